from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from mlx_fill.server.engine.step.sampler import Sampler
from mlx_fill.server.values.generation import Sampling

PROBABILITIES = [0.5, 0.3, 0.15, 0.05]
LOGITS = mx.log(mx.array(PROBABILITIES))


def shares(**sampling):
    drawn = Counter(
        Sampler(Sampling(seed=0, **sampling), [0], 4).sample(mx.tile(LOGITS, (3000, 1)), 0).tolist()
    )
    return [drawn[token] / 3000 for token in range(4)]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 1e-30}, [1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"temperature": 1, "top_k": 100_000}, PROBABILITIES),
        ({"temperature": 1, "top_p": 0.7}, [0.625, 0.375, 0, 0]),
        ({"temperature": 1, "top_p": 0}, [1, 0, 0, 0]),
        ({"temperature": 1, "min_p": 0.5}, [0.625, 0.375, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.6}, [1, 0, 0, 0]),  # Temperature comes first.
    ],
)
def test_tokens_are_drawn_in_the_right_shares(sampling, expected):
    assert shares(**sampling) == pytest.approx(expected, abs=0.03)


def test_drawing_again_after_a_forbidden_token_gives_the_masked_distribution():
    sampler, allowed = Sampler(Sampling(1, seed=0), [0], 4), np.array([False, True, True, True])
    first = sampler.sample(mx.tile(LOGITS, (2000, 1)), 0).tolist()
    drawn = Counter(token or sampler.sample_within(LOGITS, at, allowed) for at, token in enumerate(first))
    assert [drawn[token] / 2000 for token in range(4)] == pytest.approx([0, 0.6, 0.3, 0.1], abs=0.03)


def test_penalties_count_the_whole_reply_and_the_guesses_before_each_row_but_not_the_prompt():
    sampler = Sampler(Sampling(presence_penalty=1, frequency_penalty=0.01, logit_bias={0: 2.0}), [3], 4)
    scores = sampler.adjust(mx.zeros((2, 4)), [1] * 100, [2])
    assert np.allclose(scores, [[2, -2, 0, 0], [2, -2, -1.01, 0]])


def test_the_repetition_penalty_covers_the_prompt_as_in_transformers():
    sampler = Sampler(Sampling(repetition_penalty=2), [0], 3)
    assert sampler.adjust(mx.array([[4.0, -4.0, 4.0]]), [1], []).tolist() == [[2, -8, 4]]


@pytest.mark.parametrize("top_k", [0, 3])
def test_a_drafter_that_scores_fewer_tokens_in_another_order_draws_what_the_model_draws(top_k):
    sampler = Sampler(Sampling(1, top_k=top_k, seed=0), [0], 4)
    ids = mx.tile(mx.array([2, 1]), (300, 1))
    pairs = zip(
        sampler.sample(mx.tile(LOGITS, (300, 1)), 0).tolist(),
        sampler.sample(LOGITS[ids], 0, ids).tolist(),
        strict=True,
    )
    assert {(drawn, drafted) for drawn, drafted in pairs if drawn in (1, 2)} == {(1, 1), (2, 2)}
