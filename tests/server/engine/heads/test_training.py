"""Training a head on tiny random models, by a clock that counts its own readings."""

import json
import os
import signal
from itertools import count
from random import Random

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_fill.configs.errors import UserError
from mlx_fill.server.cli import main
from mlx_fill.server.engine.heads.finding import is_head, load_head
from mlx_fill.server.engine.heads.target import Target
from mlx_fill.server.engine.training import replies as replies_module
from mlx_fill.server.engine.training.learner import Learner, acceptance
from mlx_fill.server.engine.training.questions import BuiltInPrompts
from mlx_fill.server.engine.training.replies import Writer
from mlx_fill.server.engine.training.session import Session, Task
from tests.support.tiny import ARCHITECTURES, save_tiny, tiny

SMALL = {"vocab_size": 32}


@pytest.fixture(scope="module", autouse=True)
def short_replies():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replies_module, "REPLY_TOKENS", 10)
        yield


def prompts(seed=0):
    chance = Random(seed)
    return lambda many: [[1, 2, *chance.choices(range(32), k=chance.randint(2, 4))] for _ in range(many)]


def train(module, folder, readings, report=lambda _: True, memory_bytes=10**9):
    task = Task("tiny", (), prompts(), prompts(1), folder, readings, memory_bytes)
    return Session(module, task, report, count().__next__).run()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model that looks little at its context, and so can be learned in a moment."""
    module, folder, reports = tiny("llama", **SMALL), tmp_path_factory.mktemp("head"), []
    for layer in module.layers:
        layer.self_attn.o_proj.weight *= 0.02
    result = train(module, folder, 500, lambda progress: reports.append(progress) or True)
    return module, folder, result, reports


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_batched_replies_equal_solo_ones(name):
    module = tiny(name)
    writer, asked = Writer(Target.of(module), ()), [[1, 2, 3], [1, 2, 4, 5, 6, 7, 8], [1, 2, 9, 9]]
    for prompt, reply in zip(asked, writer.write(asked, [0.0] * 3, lambda _: True), strict=True):
        assert reply.following[: reply.start].tolist() == prompt[1:] and len(reply) == reply.start + 10
        tokens = mx.array([prompt[:1] + reply.following[:-1].tolist()])
        logits = module(tokens, cache=make_prompt_cache(module))[0, reply.start :]
        assert logits.argmax(-1).tolist() == reply.following[reply.start :].tolist()
        hidden = Target.of(module).trunk(tokens, cache=make_prompt_cache(module))[0]
        np.testing.assert_allclose(reply.hidden, hidden, atol=0.01)


def test_reply_ends_at_its_eos_and_a_long_prompt_loses_its_middle():
    target, long = Target.of(tiny("llama")), Random(0).choices(range(700), k=600)
    (whole,) = Writer(target, ()).write([long[:128] + long[-384:]], [0.0], lambda _: True)
    written = whole.following[whole.start :].tolist()
    (cut,) = Writer(target, written[4:5]).write([long], [0.0], lambda _: True)
    assert cut.following.tolist() == long[-cut.start :] + written[: written.index(written[4]) + 1]


def test_head_learns_within_its_time(trained):
    *_, result, reports = trained
    assert result.seconds <= 500
    assert result.acceptance[0] > 0.5 and result.acceptance[1] > 0.3
    assert result.acceptance[0] > next(report.acceptance[0] for report in reports if report.acceptance)


def test_measured_acceptance_equals_that_of_the_saved_head_with_a_real_cache(trained):
    module, folder, *_ = trained
    head = load_head(module, folder)
    # Sampled, so that many drafts are wrong.
    replies = Writer(head.target, ()).write(prompts(2)(6), [0.7] * 6, lambda _: True)
    right, tried = np.zeros(3), np.zeros(3)
    for reply in replies:
        tokens, hidden = mx.array(reply.following)[None], mx.array(reply.hidden).astype(mx.float32)[None]
        for at in range(reply.start, len(reply)):
            cache, holds = head.make_cache(), True
            states = head(tokens[:, : at + 1], hidden[:, : at + 1], cache)
            for depth, wanted in enumerate(reply.following[at + 1 : at + 4].tolist()):
                logits, ids = head.logits(states.readout[0, -1])
                holds &= ids[logits.argmax()].item() == wanted
                right[depth] += holds
                tried[depth] += 1
                states = head(mx.array([[wanted]]), states.hidden[:, -1:], cache)
    assert acceptance(head, replies) == pytest.approx(right / tried, abs=1e-3) and right[2]


def test_oldest_replies_make_room(trained):
    module, folder, *_ = trained
    head = load_head(module, folder)
    replies = Writer(head.target, ()).write(prompts()(12), [0.0] * 12, lambda _: True)
    learner = Learner(head, Random(0), sum(reply.nbytes for reply in replies[-4:]))
    learner.add(replies[:6])
    learner.add(replies[6:])
    assert learner.tokens == 4 * 10


def test_head_serves_a_quantised_copy_of_its_model_and_is_found_beside_it(trained, tmp_path):
    module = tiny("llama", **SMALL)
    nn.quantize(module, 32, 4)
    (tmp_path / "head").symlink_to(trained[1])
    assert is_head(trained[1]) and not is_head(tmp_path)
    assert load_head(module, tmp_path).config.acceptance == trained[2].acceptance


def test_head_of_another_model_or_format_is_refused(trained, tmp_path):
    module, folder, *_ = trained
    with pytest.raises(UserError, match="does not fit this model: it was trained on tiny"):
        load_head(tiny("llama", seed=1, **SMALL), folder)
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    for change, message in (
        ({"format_version": 2}, "version 2"),
        ({"width": 0}, "width: must be more than 0"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(UserError, match=message):
            load_head(module, tmp_path)


def test_quantised_half_precision_model_trains_in_little_memory(tmp_path):
    module = tiny("llama", **SMALL)
    module.set_dtype(mx.bfloat16)
    nn.quantize(module, 32, 4)
    train(module, tmp_path, 100, memory_bytes=400_000)
    head, tokens = load_head(module, tmp_path), mx.array([[3, 4]])
    logits, _ = head.logits(head(tokens, head.target.trunk(tokens), head.make_cache()).readout)
    assert logits.dtype == mx.bfloat16 and mx.isfinite(logits).all()


def test_stopping_before_there_is_a_head_says_so(tmp_path):
    with pytest.raises(UserError, match="No head was saved"):
        train(tiny("llama", **SMALL), tmp_path, 100, lambda progress: progress.tokens < 20)
    assert not list(tmp_path.iterdir())


def test_built_in_prompts_are_filled_in_and_never_repeat():
    questions = [one.messages[-1].content for one in BuiltInPrompts(["word"], Random(0)).draw(2000)]
    assert len(set(questions)) == 2000 and not any("{" in text or "\n" in text for text in questions)


def conversations(path, *questions):
    lines = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": "Yes."}]}
        for q in questions
    ]
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("recorded", [False, True])
def test_command_keeps_its_head_on_ctrl_c(recorded, model, tmp_path, monkeypatch, capsys):
    step = Learner.step
    monkeypatch.setattr(Learner, "step", lambda *args: (os.kill(os.getpid(), signal.SIGINT), step(*args)))
    flags = ["--prompts", str(conversations(tmp_path / "runs.jsonl", "A?", "B?", "C?"))] * recorded
    main(["train-head", str(model), "--out", str(tmp_path / "out"), *flags])
    assert "held-out acceptance by depth" in capsys.readouterr().out
    assert len(load_head(tiny("llama"), tmp_path / "out").config.acceptance) == 3


def test_command_refuses_bad_input_and_spares_a_models_folder(model, tmp_path):
    weights = (model / "model.safetensors").read_bytes()
    for flags, message in (
        (["--out", str(model)], "holds a model"),
        (["--out", str(model / "config.json")], "Cannot make the folder"),
        (["--out", str(tmp_path), "--minutes", "nan"], "above 0"),
        (
            ["--out", str(tmp_path), "--prompts", str(conversations(tmp_path / "runs.jsonl", "A?"))],
            "one reply",
        ),
    ):
        with pytest.raises(SystemExit, match=message):
            main(["train-head", str(model), *flags])
    assert (model / "model.safetensors").read_bytes() == weights
