"""A small model with the same vocabulary as a drafter, for text that copies nothing."""

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx

from mlx_fill.fill.guess import Draft
from mlx_fill.server.engine.cache.cache import Cache
from mlx_fill.server.engine.draft.drawing import Drawing
from mlx_fill.server.engine.model.model import UNDO_TOKENS, Model, Output, Segment
from mlx_fill.server.engine.step.sequence import Sequence

_CHUNK = 512


@dataclass(frozen=True, slots=True)
class _OwnCache:
    cache: Cache

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    def up_to(self, position: int) -> "_OwnCache | None":
        reach = self.cache.reach(position)
        return _OwnCache(self.cache.fork(reach)) if reach else None


class SmallModel:
    description = "a draft model"

    def __init__(self, model: Model) -> None:
        self.footprint = model.footprint
        self._model = model

    def can_follow(self, sequence: Sequence) -> bool:
        return True

    def write(self, depths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        caches = {sequence: self._cache(sequence) for sequence in depths}
        ready = {sequence: cache for sequence, cache in caches.items() if self._catch_up(sequence, cache)}
        drafts = self._draft({sequence: depths[sequence] for sequence in ready}, dict(ready))
        for sequence, cache in ready.items():
            # Short of the last known token, which the model itself may never be given.
            cache.rewind(sequence.request.length - 1)
            cache.forget_pass()
        return drafts

    def observe(self, sequence: Sequence, start: int, output: Output) -> None:
        """It needs only the tokens, and reads them when it next drafts."""

    def _cache(self, sequence: Sequence) -> Cache:
        if not isinstance(state := sequence.cache.draft, _OwnCache):
            state = sequence.cache.draft = _OwnCache(self._model.new_cache())
        return state.cache

    def _ids(self, sequence: Sequence, start: int, end: int | None = None) -> mx.array:
        """An image's token may lie past this model's table, and MLX would read beyond it."""
        return mx.minimum(mx.array(sequence.request.ids(start, end)), self._model.width - 1)

    def _catch_up(self, sequence: Sequence, cache: Cache) -> bool:
        """Reads one chunk of a long prompt a step, so that no stream stands still. True near its end."""
        unread = sequence.request.length - cache.length
        if unread > UNDO_TOKENS:
            ids = self._ids(sequence, cache.length, cache.length + min(_CHUNK, unread - 1))
            self._model.forward([Segment(cache, ids, 0, sequence.request.length)])
            mx.eval(cache.arrays())
        return sequence.request.length - cache.length <= UNDO_TOKENS

    def _draft(self, depths: Mapping[Sequence, int], caches: dict[Sequence, Cache]) -> dict[Sequence, Draft]:
        inputs = {s: self._ids(s, cache.length) for s, cache in caches.items()}
        drawings = {sequence: Drawing(sequence) for sequence in depths}
        for depth in range(max(depths.values(), default=0)):
            batch = [sequence for sequence in depths if depths[sequence] > depth]
            if depth == 1:  # A cache that cannot be trimmed goes back only within one pass.
                caches |= {s: caches[s].fork(caches[s].length) for s in batch if caches[s].stateful}
            outputs = self._model.forward([Segment(caches[s], inputs[s], 1) for s in batch])
            for sequence, output in zip(batch, outputs, strict=True):
                logits = output.logits[:, : sequence.sampler.width]
                inputs[sequence] = drawings[sequence].draw(logits, mx.arange(logits.size)[None])
            mx.async_eval([drawings[sequence].arrays() for sequence in batch])
        return {sequence: drawing.finish("draft") for sequence, drawing in drawings.items()}
