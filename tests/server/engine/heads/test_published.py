"""Published heads, loaded from files with the real checkpoints' names, against transformers' logits."""

import copy
import importlib
import json
import re
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_fill.configs.errors import UserError
from mlx_fill.server.engine.heads import mtp
from mlx_fill.server.engine.heads.finding import is_head, load_head
from mlx_fill.server.engine.heads.target import Target
from mlx_fill.server.engine.stock.each import groups_of
from mlx_fill.server.engine.stock.packing import Packer, Shortcuts
from mlx_fill.server.engine.stock.states import new_layers
from tests.server.engine.heads.cases import ASSISTANTS, HIDDEN, MODELS, TOKENS, VOCABULARY, drawn, inputs
from tests.support.tiny import ARCHITECTURES, tiny

HERE = Path(__file__).parent
SHAPES = json.loads((HERE / "oracle.json").read_text())
EXPECTED = np.load(HERE / "oracle.npz")


def model_for(case, **changes):
    kind = "gemma4_text" if case in ASSISTANTS else case
    classes = importlib.import_module(f"mlx_lm.models.{kind}")
    module = classes.Model(
        classes.ModelArgs.from_dict(copy.deepcopy(MODELS[kind]) | {"model_type": kind} | changes)
    )
    target = Target.of(module)
    for name, table in (("output", target.output), ("embedding", target.embedding)):
        table.weight = mx.array(drawn(name, table.weight.shape))
    return module


def checkpoint(case):
    return {name: mx.array(drawn(name, shape)) for name, shape in SHAPES[case].items()}


def write(folder, tensors, config=None, file="model.safetensors"):
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / file), tensors)
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def loaded(case, folder, module=None):
    return load_head(module or model_for(case), write(folder, checkpoint(case), ASSISTANTS.get(case)))


def model_caches(module, kv_bits=None, tokens=TOKENS):
    """Gemma's, with the oracle's keys and values, and then two wrong guesses that were undone."""
    layers, _ = new_layers(module, kv_bits)
    for number, layer in enumerate(layers):
        entries = [
            mx.array(drawn(f"{part} {number}", (1, 1, tokens, 64 if number % 2 else 32))) for part in "kv"
        ]
        layer.update_and_fetch(*(mx.concatenate([x, x[:, :, :2]], 2) for x in entries))
        layer.trim(2)
    return layers


def two_depths(head, kv_bits=None):
    """Logits over the whole vocabulary, NaN where there is none. A prompt is read in two chunks."""
    tokens, hidden = map(mx.array, inputs())
    cache = head.make_cache()
    if cache:
        states = [head(tokens[:, part], hidden[:, part], cache) for part in (slice(3), slice(3, TOKENS))]
    else:
        cache = head.view(cache, model_caches(head.target.module, kv_bits))
        states = [head(tokens[:, -2:-1], hidden[:, -1:], cache)]
    states.append(head(tokens[:, -1:], states[-1].hidden[:, -1:], cache))
    logits, ids = map(np.array, head.logits(mx.concatenate([one.readout for one in states], 1)))
    whole = np.full((*logits.shape[:2], VOCABULARY), np.nan)
    np.put_along_axis(whole, ids, logits, -1)
    return whole


def error(logits, case):
    return np.nanmean((logits - EXPECTED[case]) ** 2) ** 0.5 / EXPECTED[case].std()


def converted(tensors):
    """As a converter leaves Qwen's head: bare names, and 1 added to each norm."""
    return {name.removeprefix("mtp."): t + 1 if t.ndim == 1 else t for name, t in tensors.items()}


def quantised(tensors, **how):
    packed = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and name.endswith(".weight") and not name.endswith("mlp.gate.weight"):
            parts = zip(("weight", "scales", "biases"), mx.quantize(tensor, 32, **how), strict=False)
            packed |= {name.removesuffix("weight") + part: array for part, array in parts}
    return packed


@pytest.mark.parametrize("case", SHAPES)
def test_head_matches_transformers(case, tmp_path):
    logits = two_depths(loaded(case, tmp_path))
    assert error(logits, case) < 1e-4
    assert (np.nanargmax(logits, -1) == EXPECTED[case].argmax(-1)).all()


@pytest.mark.parametrize("case", SHAPES)
def test_quantised_head_on_a_quantised_model_stays_close(case, tmp_path):
    module = model_for(case)
    nn.quantize(module, 32, 8)
    head = load_head(module, write(tmp_path, quantised(checkpoint(case), bits=8), ASSISTANTS.get(case)))
    assert any(isinstance(part, nn.QuantizedLinear) for part in head.modules())
    # The median, since rounding may pick another cluster or expert.
    assert np.nanmedian(abs(two_depths(head) - EXPECTED[case])) < 0.05 * EXPECTED[case].std()


def test_quantisation_mode_is_read_from_the_tensors(tmp_path):
    head = load_head(model_for("qwen3_5"), write(tmp_path, quantised(checkpoint("qwen3_5"), mode="mxfp4")))
    assert head.eh_proj.mode == "mxfp4"
    assert error(two_depths(head), "qwen3_5") < 0.6


def test_assistant_reads_quantised_caches(tmp_path):
    assert error(two_depths(loaded("assistant", tmp_path), kv_bits=8), "assistant") < 0.1


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(
    ("file", "prefix", "config"),
    [
        ("model-00002-of-00002.safetensors", "language_model.mtp.", {"model_type": "qwen3_5"}),
        ("mtp.safetensors", "mtp.", None),
        ("model-mtp.safetensors", "", None),
        ("mtp/weights.safetensors", "mtp.", None),
        ("model.safetensors", "", {"model_type": "qwen3_5_mtp"}),
    ],
)
def test_qwens_head_is_found_anywhere_and_its_norms_are_shifted_once(file, prefix, config, shifted, tmp_path):
    tensors = converted(checkpoint("qwen3_5")) if shifted else checkpoint("qwen3_5")
    write(tmp_path, {prefix + name.removeprefix("mtp."): t for name, t in tensors.items()}, config, file)
    assert is_head(tmp_path) == (file == "model.safetensors")
    assert error(two_depths(load_head(model_for("qwen3_5"), tmp_path)), "qwen3_5") < 1e-4


def test_qwens_experts_may_be_fused(tmp_path):
    tensors, experts = checkpoint("qwen3_5_moe"), "mtp.layers.0.mlp.experts"
    gate, up, down = (
        mx.stack([tensors.pop(f"{experts}.{number}.{name}_proj.weight") for number in range(4)])
        for name in ("gate", "up", "down")
    )
    tensors |= {f"{experts}.gate_up_proj": mx.concatenate([gate, up], 1), f"{experts}.down_proj": down}
    assert (
        error(two_depths(load_head(model_for("qwen3_5_moe"), write(tmp_path, tensors))), "qwen3_5_moe") < 1e-4
    )


def test_glms_head_loads_from_mlx_vlms_layout_and_keeps_no_copy_of_the_embedding(tmp_path):
    table = mx.zeros((VOCABULARY, HIDDEN))
    tensors = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    for name, tensor in checkpoint("glm4_moe_lite").items():
        name = name.removeprefix("model.layers.2.").replace("shared_head.", "shared_head_")
        tensors["model." + "mtp_block." * (not re.match("[eh]norm|eh_|shared", name)) + name] = tensor
    head = load_head(
        model_for("glm4_moe_lite"), write(tmp_path, tensors, {"model_type": "glm4_moe_lite_mtp"})
    )
    assert error(two_depths(head), "glm4_moe_lite") < 1e-4
    assert all(array.shape != table.shape for _, array in tree_flatten(head.parameters()))


def test_head_takes_the_models_precision_but_for_the_routers_bias(tmp_path):
    module = model_for("glm4_moe")
    module.set_dtype(mx.bfloat16)
    head = loaded("glm4_moe", tmp_path, module)
    wide = [name for name, array in tree_flatten(head.parameters()) if array.dtype != mx.bfloat16]
    assert wide == ["layer.mlp.gate.e_score_correction_bias"]


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("tied", [False, True])
def test_large_vocabulary_is_cut_to_its_first_and_last_tokens(bits, tied, tmp_path, monkeypatch):
    module = model_for("qwen3_5", tie_word_embeddings=tied)
    if bits:
        nn.quantize(module, 32, bits)
    whole = two_depths(loaded("qwen3_5", tmp_path, module))
    monkeypatch.setattr(mtp, "_COMMON_TOKENS", 20)
    monkeypatch.setattr(mtp, "_LAST_TOKENS", 4)
    whole[..., 20:-4] = np.nan
    np.testing.assert_allclose(two_depths(load_head(module, tmp_path)), whole, atol=1e-4)
    assert Target.of(module).vocabulary_size == VOCABULARY


class Packable(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def __call__(self, tokens, cache):
        return self.head(tokens, self.head.target.embedding(tokens + 1), cache).hidden


@pytest.mark.parametrize("case", SHAPES)
@pytest.mark.parametrize("fast", [False, True])
def test_packed_equals_alone(case, fast, tmp_path):
    head = loaded(case, tmp_path)
    module = Packable(head)

    def cache(length):
        if own := head.make_cache():
            module(mx.arange(length)[None], own)
            return own
        return head.view(own, model_caches(head.target.module, tokens=length))

    runs = [mx.array([4]), mx.array([9] if case in ASSISTANTS else [9, 8, 7])]
    alone = [module(run[None], cache(length))[0] for run, length in zip(runs, (3, 9), strict=True)]
    groups, shortcuts = groups_of([[run.size] for run in runs]), Shortcuts(joins_attention=fast, absorbs=fast)
    packed, _ = Packer(module).forward(mx.concatenate(runs), [cache(3), cache(9)], groups, None, shortcuts)
    np.testing.assert_allclose(packed, mx.concatenate(alone), atol=1e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_model_without_a_head_gives_none(name, tmp_path):
    module = tiny(name)
    assert (
        load_head(module, write(tmp_path, dict(tree_flatten(module.parameters())), {"model_type": name}))
        is None
    )


@pytest.mark.parametrize(
    ("case", "config", "model", "changes", "message"),
    [
        ("qwen3_5", None, "qwen3_5", {"hidden_size": 128}, r"does not fit this model: its \S+ is \(64,"),
        ("qwen3_5", None, "qwen3_5_moe", {}, "does not fit this model: it has no layer.mlp"),
        (
            "qwen3_5",
            {"model_type": "qwen3_5_mtp"},
            "glm4_moe",
            {},
            "it is a qwen3_5_mtp, and the model is a glm4_moe",
        ),
        ("assistant", ASSISTANTS["assistant"], "assistant", {"vocab_size": 48}, "its embed_tokens.weight is"),
        ("assistant", {"model_type": "gemma4_assistant"}, "assistant", {}, "it lacks 'text_config'"),
        ("qwen3_5", {"model_type": "future_mtp"}, "qwen3_5", {}, "future_mtp are not supported"),
    ],
)
def test_head_that_cannot_be_used_gets_one_line(case, config, model, changes, message, tmp_path):
    with pytest.raises(UserError, match=message) as raised:
        load_head(model_for(model, **changes), write(tmp_path, checkpoint(case), config))
    assert "\n" not in str(raised.value)


def test_damaged_file_gets_one_line(tmp_path):
    (tmp_path / "mtp.safetensors").write_bytes(b"not tensors")
    with pytest.raises(UserError, match="Cannot load the draft head"):
        load_head(model_for("qwen3_5"), tmp_path)
