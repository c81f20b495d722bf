"""MLA takes a short segment without expanding its context, in every class of mlx-lm that can."""

from pathlib import Path

import mlx.core as mx
import mlx_lm.models
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.mla import MultiLinear

from mlx_fill.server.engine.model.model import Model, Segment
from tests.support.tiny import ARCHITECTURES, tiny

_LATENT = ARCHITECTURES["deepseek_v3"] | {"kv_lora_rank": 64, "first_k_dense_replace": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "num_shared_experts": 1, "n_shared_experts": 1}
_ROUTING = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
_KIMI = {
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 2,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
    },
    "rope_theta": 1e4,
    "model_max_length": 1024,
}
_BAILING = {"layer_group_size": 2, "group_norm_size": 1, "rope_theta": 1e4}
CLASSES = {
    "bailing_hybrid": _BAILING,
    "bailing_moe_v3": _BAILING,
    "deepseek_v3": {},
    "deepseek_v32": {"index_topk": 8, "index_head_dim": 32, "index_n_heads": 8},
    "glm4_moe_lite": {},
    "kimi_k3": _KIMI,
    "kimi_linear": _KIMI,
    "longcat_flash": {
        "attention_method": "MLA",
        "zero_expert_type": "identity",
        "ffn_hidden_size": 64,
        "moe_topk": 2,
        "expert_ffn_hidden_size": 32,
        "zero_expert_num": 1,
        "num_layers": 1,
        "rope_theta": 1e4,
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "attention_bias": False,
    },
    "mistral4": {
        "norm_topk_prob": True,
        "rope_parameters": {
            "rope_theta": 1e4,
            "llama_4_scaling_beta": 0.5,
            "original_max_position_embeddings": 7,
        },
    },
}


@pytest.fixture
def expansions(monkeypatch):
    """The length of each context whose latents are expanded to keys."""
    lengths, stock = [], MultiLinear.__call__

    def watched(self, x, transpose=True):
        lengths.extend([] if transpose else [x.shape[2]])
        return stock(self, x, transpose)

    monkeypatch.setattr(MultiLinear, "__call__", watched)
    return lengths


def test_every_class_that_absorbs_a_single_token_is_tested():
    files = Path(mlx_lm.models.__path__[0]).glob("*.py")
    assert {file.stem for file in files if "self.embed_q(" in file.read_text()} == set(CLASSES)


@pytest.mark.parametrize("name", CLASSES)
def test_a_short_segment_gets_stock_logits_without_expanding_the_context(name, expansions):
    module = tiny(name, **_LATENT | _EXPERTS | _ROUTING | CLASSES[name])
    ids = mx.arange(10, 34)
    expected = module(ids[None], cache=make_prompt_cache(module))[0, 19:]
    model = Model(module)
    caches = [model.new_cache(), model.new_cache()]
    model.forward([Segment(cache, ids[:19], 0) for cache in caches])
    expansions.clear()
    outputs = model.forward([Segment(caches[0], ids[19:], 5), Segment(caches[1], ids[19:21], 2)])
    outputs += model.forward([Segment(caches[1], ids[21:], 3)])
    assert not expansions
    logits = mx.concatenate([output.logits for output in outputs])
    assert mx.allclose(logits, mx.concatenate([expected, expected]), atol=2e-3).item()


def test_a_segment_past_the_break_even_expands_the_context(expansions):
    model = Model(tiny("deepseek_v3", **_LATENT))
    cache = model.new_cache()
    model.forward([Segment(cache, mx.arange(200), 0)])
    expansions.clear()
    model.forward([Segment(cache, mx.arange(40), 0)])
    assert set(expansions) == {240}
