"""A small model as a source of guesses, for text that copies nothing."""

import time
from itertools import accumulate
from operator import mul
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np

from mlx_fill.fill.guess import Guess
from mlx_fill.fill.odds import Odds
from mlx_fill.server.engine.cache.prefixes import Entry, PrefixCache, best_match, shared_length
from mlx_fill.server.engine.model.model import Model, Segment
from mlx_fill.server.engine.step.sequence import Sequence

_MOST_TOKENS = 8
_CHUNK = 512
_PRIOR = 0.7
_RETRY_OFFERS = 2_000  # A dropped draft model gets no new evidence, so its odds are forgotten this often.


class Draft:
    """Its tokens cost time to make, so it first offers odds and a price, and writes only what is ordered."""

    def __init__(self, model: Model, budget_bytes: int, target_step_s: float, step_s: float) -> None:
        self._model = model
        self._budget_bytes = budget_bytes
        self._target_step_s = target_step_s
        self._step_s = step_s
        self._odds = Odds()
        self._offers = 0
        self._prefixes = PrefixCache()
        # Where each sequence's last draft began, and its tokens.
        self._drafted: WeakKeyDictionary[Sequence, tuple[int, list[int]]] = WeakKeyDictionary()

    def better(self, other: Guess, sequence: Sequence) -> Guess:
        """The other source's guess or this model's offer, whichever promises more."""
        self._score(sequence)
        self._offers += 1
        if self._offers % _RETRY_OFFERS == 0:
            self._odds = Odds()
        count = min(_MOST_TOKENS, sequence.reply.room - 1)
        chance, price = self._odds.chance("draft", _PRIOR), self._price()
        promise = max((sum(accumulate([chance] * n, mul)) - n * price for n in range(count + 1)), default=0)
        if promise <= sum(accumulate(other.chances, mul)):
            return other
        return Guess((), [chance] * count, ["draft"] * count, price=price)

    def write(self, sequence: Sequence, order: Guess) -> Guess:
        if sequence.draft_cache is None:
            match = best_match(self._prefixes.entries, sequence.tokens())
            sequence.draft_cache = self._prefixes.take(match) or self._model.new_cache()
        cache = sequence.draft_cache
        while sequence.length - cache.length > _CHUNK:
            self._model.forward(
                [Segment(cache, mx.array(sequence.tokens(cache.length, cache.length + _CHUNK)), 0)]
            )
            mx.eval(cache.arrays())
        started, caught_up = time.perf_counter(), sequence.length - cache.length <= _MOST_TOKENS + 1
        token, drafted = mx.array(sequence.tokens(cache.length)), []
        for number in range(len(order.chances)):
            if number == 1 and cache.stateful:  # Such a cache cannot go back over several passes.
                cache = cache.fork(cache.length)
            logits = self._model.forward([Segment(cache, token, 1)])[0].logits
            # Drawn with the target's own noise, a draft agrees with it far more often than a greedy one.
            token = sequence.sampler.sample(
                logits[:, : sequence.sampler.width].astype(mx.float32), len(sequence.reply.written) + number
            )
            mx.async_eval(token)
            drafted.append(token)
        tokens: list[int] = mx.concatenate(drafted).tolist()  # type: ignore[assignment]
        sequence.draft_cache.rewind(sequence.length)
        if caught_up:
            self._step_s += 0.2 * ((time.perf_counter() - started) / len(tokens) - self._step_s)
        self._drafted[sequence] = (sequence.length, tokens)
        return Guess(tokens, order.chances, order.sources)

    def retire(self, sequence: Sequence) -> None:
        self._score(sequence)
        if (cache := sequence.draft_cache) and not sequence.failed:
            self._prefixes.add(Entry(sequence.tokens(0, cache.length), cache, cache.length))
            self._prefixes.shrink(self._budget_bytes)

    def _price(self) -> float:
        return self._step_s / self._target_step_s

    def _score(self, sequence: Sequence) -> None:
        start, tokens = self._drafted.pop(sequence, (sequence.length, []))
        written = sequence.tokens(start)[: len(tokens)]
        right = shared_length(written, np.array(tokens))
        for number in range(min(right + 1, len(written))):
            self._odds.record("draft", number < right)
