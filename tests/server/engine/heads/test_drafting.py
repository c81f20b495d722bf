"""A bad draft only costs time, so the engine's drafts are compared with the head's own, made offline."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import Settings
from mlx_fill.fill.sources.joining import Joiner
from mlx_fill.fill.sources.joining import _Pick as Pick
from mlx_fill.server.engine.draft.head_drafter import HeadDrafter
from mlx_fill.server.engine.draft.making import DraftWeights
from mlx_fill.server.engine.heads.distilled import DistilledConfig, DistilledHead
from mlx_fill.server.engine.heads.target import Target
from mlx_fill.server.engine.stock.states import new_layers
from mlx_fill.server.models import drafters
from mlx_fill.server.models.startup import GPU_MODEL
from mlx_fill.server.values.conversation import Conversation
from mlx_fill.server.values.generation import Limits, Sampling
from tests.server.engine.heads.cases import ASSISTANTS, drawn
from tests.server.engine.heads.test_published import checkpoint, model_for, write
from tests.support.serving import backend_for, generate
from tests.support.tiny import WIDTH, tiny_card

CASES = ["qwen3_5", "qwen3_5_moe", "deepseek_v3", "glm4_moe", "assistant", "distilled"]
NO_EOS = dict.fromkeys(tiny_card().vocabulary().eos, -100.0)


def head_for(case, module, folder):
    if case == "distilled":
        sizes = {"width": 32, "heads": 2, "kv_heads": 1, "mlp_width": 32, "window": 9, "tokens": 200}
        mx.random.seed(0)
        head = DistilledHead(Target.of(module), DistilledConfig(model="tiny", logit_scale=1, **sizes))
        head.tokens = mx.arange(599, 0, -3)
        head.save(folder)
    else:
        tensors = checkpoint(case)
        if case in ASSISTANTS:
            tensors["model.embed_tokens.weight"] = mx.array(drawn("own", (WIDTH, 32)))
        tensors = {name: t for name, t in tensors.items() if "shared_head.head" not in name}
        write(folder, tensors, ASSISTANTS.get(case))
    return drafters.load_head(module, folder)


def module_for(case):
    mx.random.seed(0)
    return model_for("qwen3_5" if case == "distilled" else case, vocab_size=WIDTH)


def served(case, folder, **settings):
    loaded = []

    def module():
        loaded.append(module_for(case))
        return loaded[0]

    def head():
        return DraftWeights(head_for(case, loaded.pop(), folder), case)

    return backend_for(module, tiny_card(), head, **settings)


def completion(prompts, temperature=0):
    sampling = Sampling(temperature, top_k=20, seed=5, logit_bias=NO_EOS)
    return Conversation(raw_prompts=tuple(prompts), sampling=sampling, limits=Limits(max_tokens=10))


def offline(head, ids, depth):
    """From one pass of the stock model over all but the last token, and one of the head."""
    ids, (layers, _) = mx.array(ids)[None], new_layers(head.target.module, None)
    stock = make_prompt_cache(head.target.module) if head.make_cache() else layers
    hidden = head.target.trunk(ids[:, :-1], cache=stock)
    cache = head.view(head.make_cache(), layers)
    tokens, hidden = (ids[:, 1:], hidden) if head.make_cache() else (ids[:, -1:], hidden[:, -1:])
    drafted, confidences = [], []
    for _ in range(depth):
        states = head(tokens, hidden, cache)
        logits, named = head.logits(states.readout[:, -1:])
        tokens = mx.take_along_axis(named, logits.argmax(-1, keepdims=True), -1)[..., 0]
        hidden = states.hidden[:, -1:]
        drafted.append(tokens.item())
        confidences.append(mx.softmax(logits, -1).max().item())
    return drafted, confidences


@pytest.fixture
def drafts(monkeypatch):
    """Each draft, with the tokens before it and its batch's size. The head is trusted to a depth of three."""
    seen, original = [], HeadDrafter.write

    def write_and_note(drafter, depths):
        written = original(drafter, depths)
        seen.extend((s.request.ids().tolist(), draft, len(written)) for s, draft in written.items())
        return written

    monkeypatch.setattr(HeadDrafter, "write", write_and_note)
    monkeypatch.setattr(Joiner, "outlook", lambda _, depth: [0.99, 0.99, 0.99, 0, 0, 0][:depth])
    monkeypatch.setattr(Joiner, "_pick", lambda _, token, source, *__: Pick(token, source, 0.99))
    return seen


@pytest.mark.parametrize("case", CASES)
def test_the_engines_drafts_equal_the_heads_own(case, tmp_path, drafts):
    first, other = tuple(range(100, 130)), tuple(range(200, 205))
    with served(case, tmp_path, prefill_chunk=11) as backend:
        alone = generate(backend, completion([first]))
        longer = generate(backend, completion([(*first, *alone.ids, 7, 8), other]))
    assert longer.tally.cached_tokens > len(first)
    assert longer.tally.guessed["head"] > longer.tally.accepted.get("head", 0)
    assert max(size for *_, size in drafts) == 2
    assert max(len(draft.tokens) for _, draft, _ in drafts) > 1
    head = head_for(case, module_for(case), tmp_path)
    for ids, draft, _ in drafts[::2]:
        tokens, confidences = offline(head, ids, len(draft.tokens))
        assert draft.tokens == tokens
        assert draft.confidences == pytest.approx(confidences, rel=1e-3)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("case", ["qwen3_5", "assistant", "distilled"])
def test_a_head_changes_no_token(case, temperature, tmp_path, drafts):
    with backend_for(lambda: module_for(case), tiny_card(), fill="off") as backend:
        expected = generate(backend, completion(["One."], temperature))
    with served(case, tmp_path) as backend:
        assert generate(backend, completion(["One."], temperature)).ids == expected.ids
    assert drafts


def loader(folder, name="tiny", **settings):
    return drafters.fetch_drafter(name, folder, Settings(**settings))


def test_a_head_in_the_models_folder_is_used_unless_it_is_switched_off(tmp_path):
    module = model_for("qwen3_5")
    write(tmp_path, checkpoint("qwen3_5"), file="mtp.safetensors")
    assert loader(tmp_path)(module).module.target.module is module
    for settings in ({"draft_model": "none"}, {"fill": "strict"}, {"hosts": "a,b"}):
        assert loader(tmp_path, **settings)(module) is None


def test_a_head_that_does_not_fit_stops_the_server_only_if_it_was_asked_for(tmp_path, caplog):
    folder = write(tmp_path / "head", checkpoint("assistant"), ASSISTANTS["assistant"])
    with pytest.raises(UserError, match="does not fit"):
        loader(tmp_path, draft_model=str(folder))(model_for("qwen3_5"))
    assert loader(tmp_path)(model_for("qwen3_5")) is None
    assert "does not fit" in caplog.text


def test_the_default_model_is_served_without_its_head_if_that_cannot_be_fetched(
    tmp_path, caplog, monkeypatch
):
    def refuse(name, **_):
        raise UserError(f"{name} is not served.")

    monkeypatch.setattr(drafters, "locate", refuse)
    assert loader(tmp_path, GPU_MODEL)(model_for("qwen3_5")) is None
    assert "MTP-4bit is not served" in caplog.text
