"""The equivalences on 4-bit weights in bfloat16, where a wide pass can flip a near tie."""

import random

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_fill.fill.guess import Guess
from mlx_fill.server.reply.reply import Reply
from mlx_fill.server.values.generation import Sampling
from tests.support.serving import Generation, backend_for, generate
from tests.support.talk import ask
from tests.support.tiny import WIDTH, tiny, tiny_card

SAMPLING = Sampling(0, logit_bias=dict.fromkeys(tiny_card().vocabulary().eos, -100.0), top_logprobs=3)
QUESTIONS = [
    ask(f"Tell me {n} things about patterns. " * n, max_tokens=24, sampling=SAMPLING) for n in (1, 2, 6)
]
NEAR = 0.3  # In log probability. Logits of this size are 0.03 apart in bfloat16.


def quantised(architecture):
    module = tiny(architecture)
    module.set_dtype(mx.bfloat16)
    nn.quantize(
        module,
        32,
        4,
        class_predicate=lambda _, part: hasattr(part, "to_quantized") and part.weight.shape[-1] % 32 == 0,
    )
    return module


def agreement(reply, expected):
    """The tokens before the first that differs, which must have been a near tie."""
    for count, (token, wanted) in enumerate(zip(reply.tokens, expected.tokens, strict=True)):
        if token.id != wanted.id:
            rivals = {rival.piece: rival.logprob for rival in wanted.top}
            assert rivals.get(token.piece, -1e9) == pytest.approx(wanted.logprob, abs=NEAR)
            return count
    return len(expected.tokens)


def test_guessed_batched_warm_and_restored_all_equal_plain(architecture, tmp_path, monkeypatch):
    def backend(**settings):
        return backend_for(lambda: quantised(architecture), tiny_card(), **settings)

    with backend(fill="off") as plain:
        expected = [generate(plain, question) for question in QUESTIONS]
    truths, chance = {reply.tally.prompt_tokens: reply.ids for reply in expected}, random.Random(0)

    def propose(reply, appetite):
        tokens = truths[reply.tally.prompt_tokens][len(reply.written) :][
            : min(reply.room - 1, chance.randrange(6))
        ]
        tokens = [token if chance.random() < 0.8 else (token + 1) % WIDTH for token in tokens]
        return Guess(tokens, [0.99] * len(tokens), ["planted"] * len(tokens))

    monkeypatch.setattr(Reply, "propose", propose)
    with backend(cache_dir=tmp_path) as filled:
        batched = [generation.wait() for generation in [Generation(filled, each) for each in QUESTIONS]]
        warm = [generate(filled, question) for question in QUESTIONS]
    with backend(cache_dir=tmp_path) as restarted:
        restored = generate(restarted, QUESTIONS[-1])
    assert warm[-1].tally.cached_tokens and restored.tally.cached_tokens
    assert sum(reply.tally.accepted.get("planted", 0) for reply in batched) > 5
    pairs = zip([*batched, *warm, restored], [*expected, *expected, expected[-1]], strict=True)
    assert sum(agreement(*pair) for pair in pairs) > 7 * 24 / 2
