"""Logits to tokens. The noise depends only on the seed and the position, never on how passes fell."""

import hashlib
from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_fill.server.engine.stock.reused import apply_min_p, apply_top_p
from mlx_fill.server.values.generation import Sampling

_TINY = 1e-30  # Noise of exactly 0 could leave no token with a finite score.
_GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature would overflow.


class Sampler:
    def __init__(self, sampling: Sampling, prompt: Sequence[int], width: int) -> None:
        self._sampling = sampling
        self.width = width
        self._bias = None
        if sampling.logit_bias:
            self._bias = self._count(list(sampling.logit_bias), mx.array(list(sampling.logit_bias.values())))
        self._repetition = sampling.repetition_penalty or 1.0
        self._penalised = bool(
            sampling.presence_penalty or sampling.frequency_penalty or self._repetition != 1
        )
        self._in_prompt = self._count(prompt) > 0 if self._repetition != 1 else None
        self._counts = mx.zeros(width)
        self._counted = 0

    def adjust(self, logits: mx.array, written: Sequence[int], guesses: Sequence[int]) -> mx.array:
        """Apply bias and penalties. Row i follows `written` and the first i guesses."""
        logits = logits.astype(mx.float32)
        if self._penalised:
            if len(written) > self._counted:
                self._counts = self._counts + self._count(written[self._counted :])
                self._counted = len(written)
            guessed = mx.array([-1, *guesses])[:, None] == mx.arange(self.width)
            counts = self._counts + mx.cumsum(guessed.astype(mx.float32), axis=0)
            if self._in_prompt is not None:
                damped = mx.where(logits > 0, logits / self._repetition, logits * self._repetition)
                logits = mx.where(self._in_prompt | (counts > 0), damped, logits)
            logits -= (
                counts * self._sampling.frequency_penalty + (counts > 0) * self._sampling.presence_penalty
            )
        return logits if self._bias is None else logits + self._bias

    def sample(self, scores: mx.array, position: int, ids: mx.array | None = None) -> mx.array:
        """One token for each row of adjusted logits; the first row is for `position`.

        A drafter scores only some tokens, which `ids` names. Each token gets the same noise either way.
        """
        sampling = self._sampling
        if not sampling.temperature or sampling.temperature < _GREEDY_BELOW:
            return _best(scores, ids)
        scores = scores / sampling.temperature
        if sampling.top_k and sampling.top_k < scores.shape[-1]:  # This spares sorting the whole vocabulary.
            places = mx.argpartition(-scores, sampling.top_k - 1, axis=-1)[:, : sampling.top_k]
            scores = mx.take_along_axis(scores, places, axis=-1)
            ids = places if ids is None else mx.take_along_axis(ids, places, axis=-1)
        if sampling.top_p is not None and sampling.top_p < 1:
            scores = apply_top_p(
                scores - mx.logsumexp(scores, axis=-1, keepdims=True), max(sampling.top_p, 1e-6)
            )
        if sampling.min_p:
            scores = apply_min_p(scores, sampling.min_p)
        keys = [mx.random.key(self._seed(position + row)) for row in range(scores.shape[0])]
        noise = mx.stack([mx.random.uniform(_TINY, 1, (self.width,), key=key) for key in keys])
        if ids is not None:
            noise = mx.take_along_axis(noise, ids, axis=-1)
        return _best(scores - mx.log(-mx.log(noise)), ids)  # Gumbel noise makes the best score a fair draw.

    def sample_within(self, scores: mx.array, position: int, allowed: NDArray[np.bool_]) -> int:
        """Sample one row again, from the allowed tokens only.

        Its noise is fresh: the first draw has shown that the old noise favoured a forbidden token.
        """
        masked = mx.where(mx.array(cast(Any, allowed[: self.width])), scores, -mx.inf)
        return int(self.sample(masked[None], -1 - position).item())  # type: ignore[arg-type]

    def _seed(self, position: int) -> int:
        return int.from_bytes(
            hashlib.blake2b(f"{self._sampling.seed} {position}".encode(), digest_size=8).digest()
        )

    def _count(self, tokens: Sequence[int], amounts: mx.array | float = 1.0) -> mx.array:
        return mx.zeros(self.width).at[mx.array(list(tokens))].add(amounts)


def _best(scores: mx.array, ids: mx.array | None) -> mx.array:
    places = mx.argmax(scores, axis=-1)
    return places if ids is None else mx.take_along_axis(ids, places[:, None], axis=-1)[:, 0]
