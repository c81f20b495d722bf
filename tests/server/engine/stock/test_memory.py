"""What a cache and a model say that they hold is what MLX counts, and dropping them frees it at once."""

import gc
import resource
import subprocess
import sys

import mlx.core as mx
import pytest

from mlx_fill.server.engine.model.model import UNDO_TOKENS, Model, Segment
from mlx_fill.server.engine.stock.states import Footprint
from tests.support.tiny import tiny

SLACK_BYTES = 4096  # For scalars and indices.
LARGE_STATE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.fixture
def active():
    """MLX's active memory since the test began. The garbage collector is off."""

    def now():
        for _ in range(2):  # An operation's inputs are let go a moment after its result is ready.
            mx.synchronize()
        return mx.get_active_memory()

    gc.collect()
    gc.disable()
    pool_bytes = mx.set_cache_limit(0)  # A buffer from the pool may be larger than was asked for.
    mx.clear_cache()
    start = now()
    yield lambda: now() - start
    mx.set_cache_limit(pool_bytes)
    gc.enable()


def step(model, caches, widths):
    segments = [
        Segment(cache, mx.arange(width) % 500, 1) for cache, width in zip(caches, widths, strict=True)
    ]
    mx.eval([output.logits for output in model.forward(segments)])


def test_start_up_leaves_nothing_and_a_dropped_model_frees_everything(architecture, active):
    module = tiny(architecture)
    gc.collect()
    weights = active()
    model = Model(module)
    assert active() - weights < SLACK_BYTES
    caches = [model.new_cache() for _ in range(3)]
    for _ in range(2):
        step(model, caches, (1, 2, 3))
    del caches
    assert active() - weights < SLACK_BYTES
    del model, module
    assert active() < SLACK_BYTES


def test_a_sequence_that_finishes_or_waits_holds_only_its_own_state(active):
    model = Model(tiny("qwen3_5", **LARGE_STATE))
    weights = active()
    finished, waiting, *others = caches = [model.new_cache() for _ in range(6)]
    for _ in range(3):
        step(model, caches, (2, 1, 3, 1, 2, 1))
    assert active() - weights <= sum(cache.nbytes for cache in caches) + SLACK_BYTES
    assert finished.nbytes <= model.footprint.bytes_for(finished.length)
    finished.rewind(finished.length - 1)
    finished.forget_pass()
    step(model, others, (1,) * 4)
    del caches, others
    assert active() - weights <= finished.nbytes + waiting.nbytes + 4 * SLACK_BYTES


@pytest.mark.parametrize("name", ["gpt_oss", "lfm2"])
def test_a_wide_pass_leaves_no_more_than_the_footprint(name, active):
    model = Model(tiny(name))
    weights, cache = active(), model.new_cache()
    step(model, [cache], [1000])
    assert active() - weights - SLACK_BYTES <= cache.nbytes <= model.footprint.bytes_for(cache.length)


def test_a_window_goes_back_as_far_as_it_promises_and_refuses_more():
    model = Model(tiny("gpt_oss"))
    ids, wide, narrow = mx.arange(600), model.new_cache(), model.new_cache()
    model.forward([Segment(wide, ids, 0), Segment(narrow, ids[:-UNDO_TOKENS], 0)])
    with pytest.raises(ValueError, match="left the window"):
        wide.layers[0].earlier(UNDO_TOKENS + 1)
    wide.rewind(narrow.length)
    first, second = model.forward([Segment(cache, ids[:1], 1) for cache in (wide, narrow)])
    assert mx.allclose(first.logits, second.logits, atol=1e-3).item()


def llama_4():
    text = {
        "model_type": "llama4_text",
        "attention_bias": False,
        "attention_chunk_size": 1000,
        "head_dim": 32,
        "hidden_size": 64,
        "interleave_moe_layer_step": 9,
        "intermediate_size": 64,
        "intermediate_size_mlp": 64,
        "max_position_embeddings": 32_768,
        "num_attention_heads": 2,
        "num_experts_per_tok": 1,
        "num_hidden_layers": 4,
        "num_key_value_heads": 1,
        "num_local_experts": 2,
        "rms_norm_eps": 1e-5,
        "rope_scaling": None,
        "rope_theta": 1e4,
        "use_qk_norm": True,
        "vocab_size": 768,
    }
    return tiny("llama4", text_config=text)


def deepseek_v41():
    return tiny(
        "deepseek_v41",
        q_lora_rank=16,
        qk_rope_head_dim=16,
        o_groups=1,
        o_lora_rank=16,
        moe_intermediate_size=32,
        n_routed_experts=4,
        num_experts_per_tok=2,
        compress_ratios=(0, 2),
        kv_source_layer_ids=(1,),
        index_source_layer_ids=(1,),
        index_n_heads=2,
        index_head_dim=32,
    )


@pytest.mark.parametrize("build", [llama_4, deepseek_v41])
def test_the_footprint_of_a_cache_of_another_class_is_a_close_bound(build):
    model = Model(build())
    cache = model.new_cache()
    for width in [200, 1] * 25:  # Sizes need only shapes, so nothing is evaluated.
        model.forward([Segment(cache, mx.arange(width), 0)])
        assert cache.nbytes <= model.footprint.bytes_for(cache.length)
    assert cache.nbytes > 0.8 * model.footprint.bytes_for(cache.length)


@pytest.mark.parametrize("tokens", [0, 50, 100, 4000])
def test_the_tokens_within_a_budget_are_those_whose_bytes_fill_it(tokens):
    footprint = Footprint(token_bytes=3, fixed_bytes=70, chunked_token_bytes=9, chunk_tokens=100)
    assert footprint.tokens_within(footprint.bytes_for(tokens) + 2) == tokens


def test_scores_cost_memory_for_each_head_only_where_attention_is_not_fused(monkeypatch):
    module = tiny("llama", num_attention_heads=8)
    assert Model(module, kv_bits=8).score_bytes > 8 * 4
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", lambda queries, *_, **__: queries + 0)
    assert Model(module).score_bytes == 1


@pytest.mark.parametrize(("limits", "after"), [((200, 256), (256, 256)), ((3000, 4000), (3000, 4000))])
def test_importing_mlx_lm_never_lowers_the_open_file_limit_nor_fails_on_it(limits, after):
    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[1] < limits[1]:
        pytest.skip("this process may not open that many files")
    program = (
        f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, {limits});"
        "import mlx_fill.server.engine.model.model; print(resource.getrlimit(resource.RLIMIT_NOFILE))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == str(after)
