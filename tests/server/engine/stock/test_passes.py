"""However sequences share passes, each gets the logits that mlx-lm's own code gives it alone."""

import random

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from benchmarks import operations
from mlx_fill.server.engine.cache.serialise import pack, read_prefix, unpack
from mlx_fill.server.engine.model.model import UNDO_TOKENS, Model, Segment
from mlx_fill.server.engine.stock.states import trims
from mlx_fill.server.values.generation import Mark
from tests.support.tiny import WIDTH, tiny


def alone(module, ids):
    return module(mx.array([ids]), cache=make_prompt_cache(module))[0]


def close(ours, theirs):
    return mx.allclose(ours, theirs, atol=2e-3, rtol=2e-3).item()


def test_sequences_that_join_leave_guess_and_fork_get_their_own_logits(architecture):
    module, rng = tiny(architecture), random.Random(0)
    model = Model(module)
    texts = {model.new_cache(): [] for _ in range(4)}
    members, late = list(texts), []
    for step in range(16):
        if step % 4 == 3:
            members = rng.sample(list(texts), 3)
        widths = [rng.choice((1, 1, 2, 3, 12) if step % 5 == 4 else (1, 2, 3)) for _ in members]
        widths = [1] * len(members) if step % 6 == 5 else widths
        fed = [[rng.randrange(WIDTH) for _ in range(width)] for width in widths]
        outputs = model.forward(
            [Segment(c, mx.array(ids), len(ids)) for c, ids in zip(members, fed, strict=True)]
        )
        for cache, position in late:  # It sat this pass out, and can still undo the one before.
            if cache not in members:
                cache.rewind(position)
                del texts[cache][position:]
        late = []
        for cache, ids, output in zip(members, fed, outputs, strict=True):
            texts[cache] += ids
            assert close(output.logits, alone(module, texts[cache])[-len(ids) :])
            position = max(1, cache.length - rng.randint(0, len(ids)))
            cache.checkpoint(position, Mark.RECENT)
            if rng.random() < 0.5:
                cache.rewind(position)
                del texts[cache][position:]
            else:
                late.append((cache, position))
            if step % 8 == 6:
                stored = read_prefix(pack(cache), position, list(map(trims, cache.layers)))
                for twin in (cache.fork(position), unpack(stored, model.new_cache())):
                    text = [*texts[cache][: twin.length], 9]
                    assert close(
                        model.forward([Segment(twin, mx.array([9]), 1)])[0].logits, alone(module, text)[-1:]
                    )


@pytest.mark.parametrize("name", ["qwen3_5", "gpt_oss"])
def test_a_wide_segment_shares_a_pass_with_guesses(name):
    module = tiny(name)
    model = Model(module)
    wide, short = model.new_cache(), model.new_cache()
    prompt = [token % WIDTH for token in range(UNDO_TOKENS + 40)]
    model.forward([Segment(short, mx.array([1, 2]), 0)])
    model.forward([Segment(wide, mx.array(prompt), 0), Segment(short, mx.array([3, 4]), 2)])
    short.rewind(3)
    outputs = model.forward([Segment(wide, mx.array([7]), 1), Segment(short, mx.array([7]), 1)])
    assert close(outputs[0].logits, alone(module, [*prompt, 7])[-1:])
    assert close(outputs[1].logits, alone(module, [1, 2, 3, 7])[-1:])


def test_a_batched_step_of_a_hybrid_builds_at_most_half_more_than_mlx_lm():
    module = tiny("qwen3_5", num_hidden_layers=4, full_attention_interval=4)
    model = Model(module)
    for streams in (8, 16):
        theirs = operations.kernels(operations.theirs(module, streams))
        assert theirs < operations.kernels(operations.ours(model, [1] * streams)) <= 1.5 * theirs


def test_unequal_widths_and_wrong_guesses_run_no_recurrent_layer_for_each_sequence():
    model = Model(tiny("qwen3_5"))
    assert operations.ours(model, [1, 2, 3] * 3)["Convolution"] == 1
    assert operations.ours(model, [1, 2, 3] * 3, wrong=True)["Convolution"] == 2
