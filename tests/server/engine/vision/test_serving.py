"""All else that the engine does, on prompts with images."""

import json
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mlx_fill.configs.settings import Settings
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.vision import decoding
from mlx_fill.server.engine.vision.tower import Tower
from mlx_fill.server.models import sight
from mlx_fill.server.models.card import ModelCard
from mlx_fill.server.models.weights import fetch_weights
from mlx_fill.server.values.attachment import Attachment
from mlx_fill.server.values.conversation import AnswerGrammar
from mlx_fill.server.values.generation import Sampling
from tests.server.engine.vision.cases import CASES, SIZES, TURNS, picture, save
from tests.server.engine.vision.support import as_url, best, oracle, save_case, seeing, talk
from tests.support.serving import Generation, generate


@pytest.fixture
def events(monkeypatch):
    """The names of the costly things that are done, in order."""
    done = []

    def watch(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (done.append(name), real(*args))[1])

    for owner, name in ((decoding, "decode"), (Tower, "encode"), (Model, "forward")):
        watch(owner, name)
    return done


def shot(number):
    return Attachment.of("image", source=as_url(picture(number, (300, 240))))


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_pictures_with_the_same_ids_get_their_own_answers_from_memory_and_disk(name, tmp_path, events):
    folder, questions = (
        save_case(tmp_path, name),
        [talk(("user", shot(n), "What is this? " * 6)) for n in (3, 4)],
    )
    with seeing(folder, cache_dir=tmp_path / "cache") as backend:
        assert backend.render(questions[0])[1] == backend.render(questions[1])[1]
        cold, warm = ([generate(backend, question) for question in questions] for _ in range(2))
    with seeing(folder, cache_dir=tmp_path / "cache") as backend:
        restored = [generate(backend, question) for question in questions]
    assert np.abs(best(cold[0])[0] - best(cold[1])[0]).max() > 0.01
    for first, again in zip(cold * 2, warm + restored, strict=True):
        np.testing.assert_allclose(best(again), best(first), atol=1e-4)
        assert again.tally.cached_tokens > 0.9 * again.tally.prompt_tokens
    assert events.count("encode") == 2


def test_old_image_is_neither_decoded_nor_encoded_again_even_where_its_prefix_has_changed(tmp_path, events):
    with seeing(save_case(tmp_path, "qwen3_5")) as backend:
        for turns in (TURNS[:1], TURNS, (("system", "Be brief."), *TURNS)):
            last = generate(backend, talk(*turns))
    assert last.tally.cached_tokens == 0
    assert (events.count("decode"), events.count("encode")) == (len(SIZES), len(SIZES))


def test_stream_gets_a_pass_between_any_two_tiles(tmp_path, events):
    words = talk(("user", "Go on."), tokens=10_000)
    with seeing(save_case(tmp_path, "smolvlm")) as backend:
        endless = replace(words.sampling, logit_bias=dict.fromkeys(backend.vocabulary.eos, -100))
        stream = Generation(backend, replace(words, sampling=endless))
        stream.next()
        generate(backend, talk(*TURNS))
        stream.cancel()
    order = " ".join(event for event in events if event != "decode")
    assert order.count("encode") == 10
    assert "encode encode" not in order


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_guesses_and_grammars_change_nothing_after_an_image(name, tmp_path):
    folder, grammar = save_case(tmp_path, name), AnswerGrammar("regex", ("[a-z]{30}",), "guided_regex")
    question = replace(talk(*TURNS, tokens=40), grammar=grammar, sampling=Sampling(temperature=1, seed=1))
    with seeing(folder, fill="off") as backend:
        plain = generate(backend, question)
    with seeing(folder) as backend:
        guessed = generate(backend, replace(question, prediction=plain.message.content))
    assert guessed.ids == plain.ids
    assert sum(guessed.tally.accepted.values()) > 10


def test_models_own_head_guesses_after_an_image_and_changes_nothing(tmp_path, caplog):
    shapes, layer = json.loads(oracle()["qwen3_5.shapes"].item()), "model.language_model.layers.1."
    head = {f"layers.0.{name.removeprefix(layer)}": shape for name, shape in shapes.items() if layer in name}
    head |= {f"{name}.weight": [48] for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head["fc.weight"] = [48, 96]
    save(tmp_path, CASES["qwen3_5"], shapes | {f"mtp.{name}": shape for name, shape in head.items()})
    question = talk(*TURNS, tokens=16)
    with seeing(tmp_path, fill="off") as backend:
        plain = generate(backend, question)
    with seeing(tmp_path, prefill_chunk=50) as backend:
        guessed = generate(backend, question)
    assert guessed.ids == plain.ids
    assert any("head" in source for source in guessed.tally.guessed), guessed.tally
    assert "drafter failed" not in caplog.text


def test_next_turn_is_read_with_its_images_while_idle(tmp_path, events):
    folder = save_case(tmp_path, "qwen3_5")
    template = folder / "chat_template.jinja"
    # Past replies are spelled otherwise than the prompt's last, so the reply's own cache cannot serve.
    template.write_text(template.read_text().replace("assistant\n{% endif %}", "assistant\n:{% endif %}"))
    question = replace(talk(*TURNS[:1], tokens=80), grammar=AnswerGrammar("regex", ("[a-z]{60}",), "regex"))
    with seeing(folder) as backend:
        first = generate(backend, question)
        passes, deadline = events.count("forward"), time.monotonic() + 30
        while (events.count("forward") == passes or backend.load().running) and time.monotonic() < deadline:
            time.sleep(0.05)
        following = talk(TURNS[0], ("assistant", first.message.content), ("user", "And?"))
        warm = generate(backend, following)
    with seeing(folder) as backend:
        np.testing.assert_allclose(best(warm), best(generate(backend, following)), atol=1e-4)
    assert warm.tally.cached_tokens > first.tally.prompt_tokens + 50


def test_tower_is_counted_from_the_first_image(tmp_path):
    folder = save_case(tmp_path, "mistral3")
    weights = load_file(folder / "model.safetensors")
    tower_bytes = sum(array.nbytes for name, array in weights.items() if "language_model" not in name)
    with seeing(folder) as backend:
        before = backend.load().active_bytes
        generate(backend, talk(*TURNS[:1]))
        while backend.load().running:
            time.sleep(0.01)
        assert before == 0 < tower_bytes < backend.load().active_bytes < 2 * tower_bytes


@pytest.mark.parametrize("name", ["mistral3", "gemma3"])
def test_broken_tower_fails_one_request_and_then_images_are_notes(tmp_path, name):
    file = save_case(tmp_path, name) / "model.safetensors"
    weights = {key.replace("vision_model.", ""): array for key, array in load_file(file).items()}
    save_file({k: array for k, array in weights.items() if "ln_pre" not in k and "fc1" not in k}, file)
    with seeing(tmp_path) as backend:
        assert "Missing" in Generation(backend, talk(*TURNS)).wait().error
        assert generate(backend, talk(*TURNS)).ids
        assert backend.render(talk(*TURNS))[0].count("vision weights cannot be loaded") == 3


@pytest.mark.parametrize(
    "cause", ["mlx-fill[vision]", "--hosts", "no vision weights", "preprocessor", "'llava'"]
)
def test_start_up_says_why_a_model_will_not_see(cause, tmp_path, monkeypatch, caplog):
    folder, hosts = save_case(tmp_path, "mistral3"), "a,b" if cause == "--hosts" else None
    assert ModelCard.read("tiny", folder, Settings()).sees
    if cause == "mlx-fill[vision]":
        monkeypatch.setattr(sight, "find_spec", lambda _: None)
    elif cause == "no vision weights":
        save_file({"language_model.norm.weight": np.ones(1)}, folder / "model.safetensors")
    elif cause == "preprocessor":
        (folder / "preprocessor_config.json").unlink()
    elif cause == "'llava'":
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "llava"}))
    fetch_weights(str(folder), Settings(hosts=hosts), None)
    assert cause in caplog.text
    assert not ModelCard.read("tiny", folder, Settings(hosts=hosts)).sees


def test_server_that_gets_no_image_imports_nothing_for_them(tmp_path):
    script = """
import sys
from pathlib import Path
from tests.support.serving import Engine, ModelBackend, Settings, generate
from tests.support.talk import Conversation, Limits, Message
from mlx_fill.server.models.card import ModelCard
from mlx_fill.server.models.weights import fetch_weights
card = ModelCard.read("tiny", Path(sys.argv[1]), Settings())
engine = Engine(fetch_weights(sys.argv[1], Settings(), None), Settings())
generate(ModelBackend(card, engine, "all"), Conversation((Message("user", "Hi."),), limits=Limits(2)))
engine.close()
print(card.sees, [m for m in sys.modules if any(word in m for word in ("mlx_vlm", "ImageOps", "image_proc"))])
"""
    command = [sys.executable, "-c", script, save_case(tmp_path, "qwen3_5")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "True []\n"
