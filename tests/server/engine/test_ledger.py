"""MLX's own count of memory stays within the budget."""

import random
import time

import mlx.core as mx

from mlx_fill.fill.guess import Guess
from mlx_fill.server.engine.model.model import Model, Segment
from mlx_fill.server.engine.step.scheduler import Scheduler
from mlx_fill.server.reply.reply import Reply
from mlx_fill.server.values.conversation import Message
from mlx_fill.server.values.generation import Sampling
from tests.support.serving import Generation, backend_for
from tests.support.talk import ask
from tests.support.tiny import tiny, tiny_card

# MLX lets an array keep up to 16 KB of slack, so these caches are larger than the other tests'.
WIDE = {"hidden_size": 256, "block_dim": 256, "head_dim": 256, "kv_lora_rank": 512, "global_head_dim": 256}
COPIED = 5  # The token that every reply repeats, so that each guess holds and a step writes many.
CHUNK = 64


def test_start_up_leaves_nothing_but_the_weights(architecture):
    before = mx.get_active_memory()
    module = tiny(architecture, **WIDE)
    weights = mx.get_active_memory() - before
    del module
    with backend_for(lambda: tiny(architecture, **WIDE), tiny_card(), cost_curve=None):
        assert mx.get_active_memory() - before < 1.002 * weights


def activations(model, context):
    """The most that a pass takes beyond the cache that it leaves."""
    cache = model.new_cache()
    mx.eval(model.forward([Segment(cache, mx.zeros(context, mx.int32), 1, context + 2 * CHUNK)])[0].logits)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(model.forward([Segment(cache, mx.zeros(2 * CHUNK, mx.int32), 2 * CHUNK)])[0].logits)
    return mx.get_peak_memory() - before


def test_a_soak_with_copying_replies_forks_and_a_cache_folder(architecture, tmp_path, monkeypatch):
    model = Model(tiny(architecture, **WIDE))
    budget, allowance = 3 * model.footprint.bytes_for(700), activations(model, 700)
    del model
    monkeypatch.setattr(
        Reply,
        "propose",
        lambda reply, _: Guess([COPIED] * 31, [1.0] * 31, ["a"] * 31).cut(max(reply.room - 1, 0)),
    )
    between_steps, step = [], Scheduler.step

    def watched(scheduler, in_flight):
        mx.synchronize()
        between_steps.append(mx.get_active_memory())
        return step(scheduler, in_flight)

    monkeypatch.setattr(Scheduler, "step", watched)
    chance, sampling = random.Random(0), Sampling(temperature=0, logit_bias={COPIED: 100.0})
    settings = {"memory_gb": budget / 1e9, "cache_dir": tmp_path, "prefill_chunk": CHUNK}
    with backend_for(lambda: tiny(architecture, **WIDE), tiny_card(), **settings) as backend:
        weights = mx.get_active_memory()
        mx.reset_peak_memory()
        started = []
        for number in range(14):
            system = Message("system", f"Agent {chance.randrange(4)} has a long opening. " * 8)
            fields = {"max_tokens": chance.choice([8, 200, 700]), "choices": chance.choice([1, 2])}
            started.append(Generation(backend, ask(system, f"Task {number}.", sampling=sampling, **fields)))
            time.sleep(0.01)
        assert all(generation.wait().finish for generation in started)
        peak = mx.get_peak_memory() - weights
    print(f"{architecture}: {max(between_steps) - weights} and {peak} of {budget} + {allowance}")
    assert budget / 2 < max(between_steps) - weights
    assert peak <= budget + allowance
