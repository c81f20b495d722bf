"""Teaches a head from the model's replies, and measures how often it is right."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
from numpy.typing import NDArray

from mlx_fill.server.engine.heads.distilled import DistilledHead
from mlx_fill.server.engine.training.replies import Example

MEASURED_DEPTHS = 3
_BATCH_REPLIES = 8
_RATE = 0.02
_VECTOR_RATE = 0.003
_SHARPNESS = 1.5  # A guess counts only if it is the model's choice, so the model's favourite weighs more.
_STATE_WEIGHT = 4.0  # Of the distance to the model's next state, beside the cross-entropy.
_DEEP_EVERY = 3  # Every so many steps also train the second depth, which doubles their cost.
_DEEP_WEIGHT = 0.6
_NOISE = 1.2  # Up to so many standard deviations are added to each input, against learning by heart.


@dataclass(frozen=True, slots=True)
class _Batch:
    """Replies padded to one length."""

    following: mx.array
    hidden: mx.array
    choices: mx.array
    logits: mx.array
    own: NDArray[np.bool_]  # Where the following token is the model's own.

    @classmethod
    def of(cls, replies: Sequence[Example]) -> "_Batch":
        length = max(map(len, replies)) + MEASURED_DEPTHS

        def padded(name: str) -> mx.array:
            arrays = [getattr(reply, name) for reply in replies]
            joined = np.zeros((len(arrays), length, *arrays[0].shape[1:]), arrays[0].dtype)
            for row, array in zip(joined, arrays, strict=True):
                row[: len(array)] = array
            return mx.array(joined)

        own = np.array([[reply.start <= at < len(reply) for at in range(length)] for reply in replies])
        return cls(
            padded("following"), padded("hidden").astype(mx.float32), padded("choices"), padded("logits"), own
        )

    @property
    def width(self) -> int:
        return self.following.shape[1] - MEASURED_DEPTHS

    def shifted(self, array: Any, depth: int) -> Any:
        return array[:, depth : depth + self.width]


class _Unrolled:
    """A cache for drafting from every position at once, with a call for each depth.

    As when serving, a draft sees the first depth's entries up to where it began, and then only its own.
    """

    def __init__(self) -> None:
        self.offset = 0  # The depth: each one stands a position further on.
        self._entries: list[tuple[mx.array, mx.array]] = []

    def make_mask(self, width: int, **_: object) -> mx.array:
        return mx.concatenate([mx.tri(width, width, 0), *[mx.eye(width)] * self.offset], 1).astype(mx.bool_)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        self._entries.append((keys, values))
        self.offset += 1
        return tuple(mx.concatenate(list(parts), 2) for parts in zip(*self._entries, strict=True))


def _drafts(
    head: DistilledHead, batch: _Batch, depths: int, noise: float = 0
) -> Iterator[tuple[int, mx.array]]:
    """Each depth, from 1, with the head's states there, given that its earlier guesses were right."""
    hidden, cache = batch.shifted(batch.hidden, 0), [_Unrolled()]
    if noise:
        hidden += noise * head.hidden_spread * mx.random.uniform(-1, 1, hidden.shape)
    for depth in range(depths):
        hidden = head(batch.shifted(batch.following, depth), hidden, cache).hidden
        yield depth + 1, hidden


def acceptance(head: DistilledHead, replies: Sequence[Example]) -> list[float]:
    """For each depth, the share of drafts that are right that far."""
    right, tried = np.zeros(MEASURED_DEPTHS), np.zeros(MEASURED_DEPTHS)
    for first in range(0, len(replies), _BATCH_REPLIES):
        batch = _Batch.of(replies[first : first + _BATCH_REPLIES])
        began = holds = batch.shifted(batch.own, 0)
        for depth, hidden in _drafts(head, batch, MEASURED_DEPTHS):
            guesses = head.tokens[head.logits(hidden)[0].argmax(-1)]
            counts = began & batch.shifted(batch.own, depth)
            holds = holds & counts & np.array(guesses == batch.shifted(batch.following, depth))
            right[depth - 1] += holds.sum()
            tried[depth - 1] += counts.sum()
    return [round(float(share), 4) for share in right / np.maximum(tried, 1)]


class Learner:
    def __init__(self, head: DistilledHead, chance: Random, limit_bytes: int) -> None:
        self._head, self._chance, self._limit_bytes = head, chance, limit_bytes
        # Muon learns more from each token than Adam, and tokens are what costs.
        self._matrices = optimizers.Muon(_RATE, momentum=0.9, weight_decay=0, ns_steps=3)
        self._vectors = optimizers.Adam(_VECTOR_RATE)
        self._optimizer = optimizers.MultiOptimizer(
            [self._matrices, self._vectors], [lambda _, w: w.ndim == 2]
        )
        self._counts = np.zeros(head.target.vocabulary_size)
        self._replies: list[Example] = []
        self._batches: list[list[Example]] = []
        self.steps = self.tokens_seen = 0
        self.tokens = 0  # That the model wrote, in the replies that are kept.

    @property
    def has_batches(self) -> bool:
        """False between two rounds through the replies. The first round after `add` takes only the new."""
        return bool(self._batches)

    def add(self, replies: Sequence[Example]) -> None:
        """The oldest replies make room. The head goes on to guess among the tokens likeliest so far."""
        head = self._head
        if not self._replies:
            self._standardise(replies)
        for reply in replies:
            choices, logits = reply.choices[reply.start :], reply.logits[reply.start :]
            odds = np.exp(logits - logits[:, :1])
            # A token that only one reply dwells on is that reply's subject, and no common word.
            tokens, places = np.unique(choices, return_inverse=True)
            self._counts[tokens] += np.sqrt(
                np.bincount(places.ravel(), (odds / odds.sum(1)[:, None]).ravel())
            )
        self._replies += replies
        excess = sum(reply.nbytes for reply in self._replies) - self._limit_bytes
        while excess > 0 and len(self._replies) > 1:
            excess -= self._replies.pop(0).nbytes
        self.tokens = sum(len(reply) - reply.start for reply in self._replies)
        self._batches = self._batched(replies)
        self._choose_tokens(np.argsort(-self._counts, kind="stable")[: head.config.tokens])

    def _choose_tokens(self, tokens: NDArray[np.intp]) -> None:
        head = self._head
        head.tokens = mx.array(tokens.astype(np.int32))
        head.use_tokens(head.tokens)
        places = np.full(len(self._counts), -1, np.int32)
        places[tokens] = np.arange(len(tokens))
        self._places = mx.array(places)
        # In full precision, for the gradient's sake, and since a CPU multiplies nothing else quickly.
        identity = mx.eye(head.target.hidden_size, dtype=head.target.dtype)
        self._output = (head.logits(identity)[0] - head.logits(identity[:1] * 0)[0]).astype(mx.float32)
        self._output *= head.config.logit_scale
        mx.eval(self._output)

    def step(self, rate: float) -> None:
        """`rate` is a share of the highest learning rate."""
        self._batches = self._batches or self._batched(self._replies)
        batch = _Batch.of(self._batches.pop())
        self.steps += 1
        self.tokens_seen += int(batch.own.sum())
        self._matrices.learning_rate, self._vectors.learning_rate = rate * _RATE, rate * _VECTOR_RATE
        _, gradients = nn.value_and_grad(self._head, self._loss)(batch, 1 + (self.steps % _DEEP_EVERY == 0))
        self._optimizer.update(self._head, gradients)
        mx.eval(self._head.parameters(), self._optimizer.state)

    def _loss(self, batch: _Batch, depths: int) -> mx.array:
        """Only its gradient has a meaning."""
        loss = mx.array(0.0)
        for depth, hidden in _drafts(self._head, batch, depths, _NOISE):
            rows, columns = (mx.array(at) for at in np.nonzero(batch.shifted(batch.own, depth)))
            if rows.size:
                guessed, wanted = hidden[rows, columns], (rows, columns + depth)
                pull = self._cross_entropy_gradient(
                    mx.stop_gradient(guessed), batch.choices[wanted], batch.logits[wanted]
                )
                distance = mx.abs((guessed - batch.hidden[wanted]) / self._head.hidden_spread).mean()
                loss += _DEEP_WEIGHT ** (depth - 1) * (
                    (guessed * pull).sum(-1).mean() + _STATE_WEIGHT * distance
                )
        return loss

    def _cross_entropy_gradient(self, guessed: mx.array, choices: mx.array, logits: mx.array) -> mx.array:
        """Written out, it takes one softmax where differentiating takes two; they dominate on a CPU."""
        places = self._places[choices]
        wanted = mx.softmax(_SHARPNESS * logits, -1) * (places >= 0)
        odds = mx.softmax(guessed @ self._output, -1) * wanted.sum(-1, keepdims=True)
        error = odds.at[mx.arange(len(places))[:, None], mx.maximum(places, 0)].subtract(wanted)
        return error @ self._output.T

    def _batched(self, replies: Sequence[Example]) -> list[list[Example]]:
        """In random order. A batch's replies are of similar lengths, so that little is padding."""
        ordered = sorted(replies, key=lambda reply: len(reply) + 24 * self._chance.random())
        batches = [ordered[at : at + _BATCH_REPLIES] for at in range(0, len(ordered), _BATCH_REPLIES)]
        self._chance.shuffle(batches)
        return batches

    def _standardise(self, replies: Sequence[Example]) -> None:
        head, sample = self._head, replies[:32]
        hidden = mx.array(np.concatenate([reply.hidden[reply.start :] for reply in sample]))
        embedded = head.target.embedding(mx.array(np.concatenate([reply.following for reply in sample])))
        head.hidden_mean, head.hidden_spread = _moments(hidden)
        head.embedding_mean, head.embedding_spread = _moments(embedded)


def _moments(rows: mx.array) -> tuple[mx.array, mx.array]:
    rows = rows.astype(mx.float32)
    spread = rows.std(0)
    return rows.mean(0), mx.maximum(spread, 0.1 * spread.mean() + 1e-6)
