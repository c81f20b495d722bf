"""What `server/engine/stock` assumes about mlx-lm's insides. A release that changes any of it fails here.

At start-up a broken assumption only turns a shortcut off, and the server goes on, correct but slow.
"""

import inspect

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm import utils
from mlx_lm.models import base, cache

from mlx_fill.server.engine.model.model import Model, Segment
from mlx_fill.server.engine.stock import reused
from mlx_fill.server.engine.stock.packing import Shortcuts
from mlx_fill.server.engine.stock.recurrent import RecurrentCache
from mlx_fill.server.engine.stock.window import WindowCache
from tests.support.tiny import tiny

ATTENTION = Shortcuts(joins_attention=True)
HYBRID = Shortcuts(joins_attention=True, stacks=True, pads=True)
EXPECTED = {
    "llama": (ATTENTION, {cache.KVCache}),
    "qwen3_5": (HYBRID, {cache.KVCache, RecurrentCache}),
    "gemma4_text": (ATTENTION, {cache.KVCache, WindowCache}),
    "gpt_oss": (ATTENTION, {cache.KVCache, WindowCache}),
    "deepseek_v3": (Shortcuts(joins_attention=True, absorbs=True), {cache.KVCache}),
    "lfm2": (HYBRID, {cache.KVCache, RecurrentCache}),
    # Its state decays over padding.
    "nemotron_h": (Shortcuts(joins_attention=True, stacks=True), {cache.KVCache, RecurrentCache}),
}


@pytest.mark.parametrize("quantised", [False, True])
def test_each_architecture_keeps_its_abilities(architecture, quantised):
    module = tiny(architecture)
    if quantised:
        module.set_dtype(mx.bfloat16)
        nn.quantize(
            module,
            32,
            4,
            class_predicate=lambda _, part: hasattr(part, "to_quantized") and part.weight.shape[-1] % 32 == 0,
        )
    model, (shortcuts, classes) = Model(module), EXPECTED[architecture]
    assert (model.packs, model.undoes, model.shortcuts) == (True, True, shortcuts)
    empty = model.new_cache()
    assert set(map(type, empty.layers)) == classes
    (output,) = model.forward([Segment(empty, mx.arange(3), 1)])
    assert output.hidden.shape == (3, 64), "the trunk was not found"


def test_the_number_of_heads_is_found(architecture):
    few, many = (Model(tiny(architecture, num_attention_heads=heads)).score_bytes for heads in (2, 4))
    assert few < many or few == 1  # Where the device fuses attention, heads do not count.


@pytest.mark.parametrize(
    ("function", "leading", "named"),
    [
        (base.scaled_dot_product_attention, "queries keys values cache scale mask", ""),
        (base.create_causal_mask, "N offset", "window_size"),
        (cache.RotatingKVCache.make_mask, "self N window_size return_array", ""),
        (cache.ArraysCache.prepare, "self", "lengths"),
        (utils.load_model, "model_path", "lazy trust_remote_code get_model_classes"),
        (reused.sharded_load, "repo pipeline_group", "return_config tokenizer_config trust_remote_code"),
        (reused.apply_top_p, "logprobs top_p", ""),
        (reused.apply_min_p, "logprobs min_p", ""),
    ],
)
def test_functions_take_the_arguments_that_we_give(function, leading, named):
    names = list(inspect.signature(function).parameters)
    assert names[: len(leading.split())] == leading.split()
    assert set(named.split()) <= set(names)


@pytest.mark.parametrize(
    ("layer", "fields"),
    [
        (cache.KVCache(), "keys values offset"),
        (cache.QuantizedKVCache(), "keys values offset group_size bits"),
        (cache.RotatingKVCache(8), "keys values offset keep max_size _idx"),
        (cache.ChunkedKVCache(8), "keys values offset chunk_size start_position"),
        (cache.ArraysCache(2), "cache left_padding lengths"),
    ],
)
def test_caches_have_the_fields_that_we_set_in_the_order_that_is_stored_on_disk(layer, fields):
    assert set(vars(layer)) == set(fields.split())
    vars(layer).update({name: name for name in fields.split()})
    assert list(layer.state) == fields.split()


@pytest.mark.parametrize("layer", [cache.KVCache(), cache.QuantizedKVCache()])
def test_a_buffer_grows_by_the_step_of_its_instance(layer):
    layer.step = 300
    layer.update_and_fetch(*[mx.zeros((1, 1, 2, 64))] * 2)
    assert layer.keys[0].shape[-2] == 300
