"""Batched equals solo and warm equals cold, within a memory budget."""

import gc
import random
import time

import mlx.core as mx
import pytest

from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.stock.states import Footprint
from mlx_fill.server.values.conversation import Message, RequestError
from mlx_fill.server.values.generation import QueueFullError, Sampling
from tests.support.serving import Generation, backend_for, generate
from tests.support.talk import ask
from tests.support.tiny import tiny, tiny_card

NO_EOS = dict.fromkeys(tiny_card().vocabulary().eos, -100.0)
SYSTEM = Message("system", "You are one of several agents that share this long opening. " * 4)


def requests(count):
    chance = random.Random(1)
    for number in range(count):
        words = " ".join(
            chance.choices(["match", "pattern", "string", "flags", "group"], k=chance.randrange(1, 50))
        )
        sampling = Sampling(
            chance.choice([0, 1]), seed=number, logit_bias=NO_EOS, top_logprobs=chance.choice([None, 0])
        )
        yield ask(*[SYSTEM] * (number % 3 > 0), words, max_tokens=chance.randrange(2, 40), sampling=sampling)


def idle(backend):
    while (load := backend.load()).running or load.waiting:
        time.sleep(0.01)
    return load


def cold(architecture, conversations):
    """Each alone, with no guesses and nothing cached."""
    with (
        pytest.MonkeyPatch.context() as patch,
        backend_for(lambda: tiny(architecture), tiny_card(), fill="off") as backend,
    ):
        patch.setattr("mlx_fill.server.engine.cache.prefixes.PrefixCache.add", lambda *_: None)
        return [generate(backend, conversation) for conversation in conversations]


@pytest.mark.parametrize("sequences_that_fit", [2, 100])
def test_batched_equals_solo_under_joins_cancellations_and_evictions(architecture, sequences_that_fit):
    conversations, chance = list(requests(10)), random.Random(2)
    expected = cold(architecture, conversations)
    memory_gb = sequences_that_fit * Model(tiny(architecture)).footprint.bytes_for(400) / 1e9
    with backend_for(
        lambda: tiny(architecture), tiny_card(), memory_gb=memory_gb, prefill_chunk=90
    ) as backend:
        started = []
        for number in chance.choices(range(10), k=24):
            started.append((number, generation := Generation(backend, conversations[number])))
            if chance.random() < 0.3:
                generation.next()
            if chance.random() < 0.2:
                started.pop(chance.randrange(len(started)))[1].cancel()
        for number, generation in started:
            assert generation.wait().ids == expected[number].ids
            logprobs = [
                [token.logprob or 0 for token in each.tokens] for each in (generation, expected[number])
            ]
            assert logprobs[0] == pytest.approx(logprobs[1], abs=2e-3)
        load = idle(backend)
    assert any(generation.tally.cached_tokens for _, generation in started)
    assert load.active_bytes == 0 < load.cached_bytes <= load.budget_bytes


def test_a_sequence_sent_back_to_the_queue_finishes_the_same(architecture, monkeypatch):
    # With nothing reserved for growth or checkpoints, both start and then run out of room.
    monkeypatch.setattr("mlx_fill.server.engine.ledger.HEADROOM_TOKENS", 1)
    monkeypatch.setattr(
        "mlx_fill.server.engine.stock.footprint.Footprint", lambda *sizes: Footprint(*sizes[:4])
    )
    sampling = Sampling(1, seed=1, logit_bias=NO_EOS)
    conversations = [ask(words, max_tokens=150, sampling=sampling) for words in ("One.", "Two.")]
    expected = cold(architecture, conversations)
    memory_gb = 2 * Model(tiny(architecture)).footprint.bytes_for(100) / 1e9
    with backend_for(lambda: tiny(architecture), tiny_card(), memory_gb=memory_gb, fill="off") as backend:
        first, second = (
            g.wait() for g in [Generation(backend, conversation) for conversation in conversations]
        )
    assert [first.ids, second.ids] == [each.ids for each in expected]
    assert max(second.tally.passes) > second.tally.prompt_tokens


def test_warm_equals_cold_for_next_turns_retries_and_forks(architecture):
    sampling = Sampling(temperature=0, logit_bias=NO_EOS)
    first = ask(SYSTEM, "First.", max_tokens=20, sampling=sampling)
    with backend_for(lambda: tiny(architecture), tiny_card()) as backend:
        opening = generate(backend, first)
        later = [
            ask(
                SYSTEM,
                "First.",
                Message("assistant", "Something else."),
                "Next.",
                max_tokens=20,
                sampling=sampling,
            ),
            first,
            ask(SYSTEM, "Another conversation.", max_tokens=20, sampling=sampling),
        ]
        warm = [generate(backend, conversation) for conversation in later]
    assert [each.ids for each in warm] == [each.ids for each in cold(architecture, later)]
    assert all(each.tally.cached_tokens > opening.tally.prompt_tokens - 30 for each in warm)


def test_requests_that_share_an_unfinished_prefix_compute_it_once(architecture):
    with backend_for(lambda: tiny(architecture), tiny_card(), prefill_chunk=16) as backend:
        started = [Generation(backend, ask(SYSTEM, f"Task {number}.", max_tokens=2)) for number in range(4)]
        tallies = [generation.wait().tally for generation in started]
    assert [tally.prompt_tokens - tally.cached_tokens < 30 for tally in tallies] == [False, True, True, True]


def test_when_idle_the_accounting_matches_mlx(architecture):
    # MLX lets an array keep up to 16 KB of slack, so these caches are larger than the other tests'.
    wide = {
        "hidden_size": 256,
        "block_dim": 256,
        "head_dim": 256,
        "kv_lora_rank": 512,
        "global_head_dim": 256,
        "ssm_state_size": 256,
    }
    with backend_for(lambda: tiny(architecture, **wide), tiny_card()) as backend:
        gc.collect()
        before = mx.get_active_memory()
        for generation in [Generation(backend, conversation) for conversation in requests(6)]:
            generation.wait()
        counted = idle(backend).cached_bytes
        time.sleep(0.05)
        assert mx.get_active_memory() - before == pytest.approx(counted, rel=0.05)


def test_a_prompt_that_can_never_fit_is_refused_before_any_pass():
    memory_gb = Model(tiny("llama")).footprint.bytes_for(100) / 1e9
    with backend_for(lambda: tiny("llama"), tiny_card(), memory_gb=memory_gb) as backend:
        with pytest.raises(RequestError) as refusal:
            Generation(backend, ask("word " * 200))
        assert refusal.value.code == "context_length_exceeded"
        assert generate(backend, ask("Hi.", sampling=Sampling(logit_bias=NO_EOS))).finish.reason == "length"


def test_a_full_queue_refuses_and_recovers():
    endless = ask("Hi.", sampling=Sampling(logit_bias=NO_EOS))
    with backend_for(lambda: tiny("llama"), tiny_card(), max_batch=1, max_queue=1) as backend:
        started = [Generation(backend, endless) for _ in range(2)]
        with pytest.raises(QueueFullError):
            Generation(backend, endless)
        for generation in started:
            generation.cancel()
        idle(backend)
        assert generate(backend, ask("Hi.", max_tokens=1)).finish


def test_a_cancelled_request_leaves_its_prefill_for_the_retry():
    endless = ask(SYSTEM, "Hi.", sampling=Sampling(logit_bias=NO_EOS))
    with backend_for(lambda: tiny("llama"), tiny_card()) as backend:
        generation = Generation(backend, endless)
        generation.next()
        generation.cancel()
        idle(backend)
        tally = generate(backend, ask(SYSTEM, "Hi.", max_tokens=1)).tally
    assert tally.cached_tokens == tally.prompt_tokens - 1


def test_quantised_caches_are_smaller_and_reused():
    held = {}
    for bits in (None, 8):
        with backend_for(lambda: tiny("llama"), tiny_card(), kv_bits=bits) as backend:
            first, again = (generate(backend, ask(SYSTEM, "Hi.", max_tokens=9)) for _ in range(2))
            held[bits] = idle(backend).cached_bytes
    assert again.ids == first.ids
    assert again.tally.cached_tokens and held[8] < held[None] / 2
