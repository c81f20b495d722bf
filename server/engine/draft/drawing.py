"""Draws a drafter's tokens as the model would draw its own."""

from typing import cast

import mlx.core as mx

from mlx_fill.fill.guess import Draft
from mlx_fill.server.engine.step.sequence import Sequence


class Drawing:
    """One sequence's draft as it grows. Nothing is read from the device until it is finished."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self.tokens: list[mx.array] = []
        self._confidences: list[mx.array] = []

    def draw(self, logits: mx.array, ids: mx.array) -> mx.array:
        """`logits` is one row, over the tokens that `ids` names."""
        sampler, scores = self._sequence.sampler, logits.astype(mx.float32)
        # With the model's own noise, a draft agrees with it far more often than a greedy one.
        token = sampler.sample(scores, len(self._sequence.reply.written) + len(self.tokens), ids)
        self.tokens.append(token)
        self._confidences.append(mx.where(ids == token, mx.softmax(scores, axis=-1), 0).sum(axis=-1))
        return token

    def arrays(self) -> list[mx.array]:
        return [*self.tokens, *self._confidences]

    def finish(self, source: str) -> Draft:
        tokens = [cast(int, token.item()) for token in self.tokens]
        # A damaged head gives NaN, which fails every comparison.
        confidences = [value if (value := cast(float, c.item())) >= 0 else 0.0 for c in self._confidences]
        return Draft(tokens, confidences, source)
