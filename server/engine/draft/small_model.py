"""A small model with the same vocabulary as a drafter, for text that copies nothing."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import cast

import mlx.core as mx

from mlx_fill.fill.guess import Guess
from mlx_fill.fill.odds import Odds
from mlx_fill.server.engine.cache.cache import Cache
from mlx_fill.server.engine.model.model import UNDO_TOKENS, Model, Output, Segment
from mlx_fill.server.engine.step.sequence import Sequence

_SOURCE = "draft"
_MOST_TOKENS = 8
_CHUNK = 512
_PRIOR = 0.7
_RETRY_PASSES = 2_000  # A drafter that is never chosen gets no new evidence, so its odds are forgotten.


@dataclass(slots=True)
class _State:
    cache: Cache  # The small model's own.
    drafted_at: int = 0
    drafted: list[int] = field(default_factory=list)  # Until they are scored.

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    def up_to(self, position: int) -> "_State | None":
        reach = self.cache.reach(position)
        return _State(self.cache.fork(reach)) if reach else None


class SmallModel:
    def __init__(self, model: Model, target_step_seconds: float, step_seconds: float) -> None:
        self.footprint = model.footprint
        self._model = model
        self._target_step_seconds = target_step_seconds
        self._step_seconds = step_seconds
        self._odds = Odds()
        self._passes = 0

    def offer(self, sequence: Sequence) -> Guess:
        count = max(0, min(_MOST_TOKENS, sequence.reply.room - 1))
        return Guess((), [self._odds.chance(_SOURCE, _PRIOR)] * count, [_SOURCE] * count, price=self._price())

    def write(self, orders: Mapping[Sequence, Guess]) -> dict[Sequence, Guess]:
        states = {sequence: self._state(sequence) for sequence in orders}
        ready = {
            sequence: state for sequence, state in states.items() if self._catch_up(sequence, state.cache)
        }
        if not ready:
            return {}
        started = time.perf_counter()
        only_drafts = all(
            s.request.length - state.cache.length <= _MOST_TOKENS + 2 for s, state in ready.items()
        )
        drafts = self._draft({sequence: len(orders[sequence].chances) for sequence in ready}, ready)
        if only_drafts:
            seconds = (time.perf_counter() - started) / sum(map(len, drafts.values()))
            self._step_seconds += 0.2 * (seconds - self._step_seconds)
        for sequence, state in ready.items():
            # Short of the last known token, which the model itself may never be given.
            state.cache.rewind(sequence.request.length - 1)
            state.cache.forget_pass()
            state.drafted_at, state.drafted = sequence.request.length, drafts[sequence]
        return {s: Guess(tokens, orders[s].chances, orders[s].sources) for s, tokens in drafts.items()}

    def observe(self, sequence: Sequence, start: int, output: Output) -> None:
        self._passes += 1
        if self._passes % _RETRY_PASSES == 0:
            self._odds = Odds()
        if isinstance(state := sequence.cache.draft, _State) and state.drafted:
            written = sequence.request.ids(state.drafted_at).tolist()[: len(state.drafted)]
            right = len(commonprefix([written, state.drafted]))
            for number in range(min(right + 1, len(written))):
                self._odds.record(_SOURCE, number < right)
            state.drafted = []

    def _state(self, sequence: Sequence) -> _State:
        if not isinstance(state := sequence.cache.draft, _State):
            state = sequence.cache.draft = _State(self._model.new_cache())
        return state

    def _catch_up(self, sequence: Sequence, cache: Cache) -> bool:
        """Reads one chunk of a long prompt a step, so that no stream stands still. True near its end."""
        unread = sequence.request.length - cache.length
        if unread > UNDO_TOKENS:
            ids = sequence.request.ids(cache.length, cache.length + min(_CHUNK, unread - 1))
            self._model.forward([Segment(cache, mx.array(ids), 0, sequence.request.length)])
            mx.eval(cache.arrays())
        return sequence.request.length - cache.length <= UNDO_TOKENS

    def _draft(
        self, depths: Mapping[Sequence, int], states: Mapping[Sequence, _State]
    ) -> dict[Sequence, list[int]]:
        caches = {sequence: state.cache for sequence, state in states.items()}
        inputs = {
            sequence: mx.array(sequence.request.ids(cache.length)) for sequence, cache in caches.items()
        }
        drafts: dict[Sequence, list[mx.array]] = {sequence: [] for sequence in depths}
        for depth in range(max(depths.values())):
            batch = [sequence for sequence in depths if depths[sequence] > depth]
            if depth == 1:  # A cache that cannot be trimmed goes back only within one pass.
                caches |= {s: caches[s].fork(caches[s].length) for s in batch if caches[s].stateful}
            outputs = self._model.forward([Segment(caches[s], inputs[s], 1) for s in batch])
            for sequence, output in zip(batch, outputs, strict=True):
                # Drawn with the model's own noise, a draft agrees with it far more often than a greedy one.
                scores = output.logits[:, : sequence.sampler.width].astype(mx.float32)
                ids = mx.arange(scores.shape[-1])[None]
                inputs[sequence] = sequence.sampler.sample(scores, len(sequence.reply.written) + depth, ids)
                drafts[sequence].append(inputs[sequence])
            mx.async_eval([inputs[sequence] for sequence in batch])
        return {s: cast(list[int], mx.concatenate(tokens).tolist()) for s, tokens in drafts.items()}

    def _price(self) -> float:
        return self._step_seconds / self._target_step_seconds
