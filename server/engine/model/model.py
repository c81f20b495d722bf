"""A loaded model behind one call: a pass over segments of tokens."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, compress, groupby

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.configs.errors import UserError
from mlx_fill.server.engine.cache.cache import Cache
from mlx_fill.server.engine.stock import states
from mlx_fill.server.engine.stock.each import groups_of
from mlx_fill.server.engine.stock.footprint import footprint
from mlx_fill.server.engine.stock.packing import Packer, Shortcuts
from mlx_fill.server.engine.stock.recurrent import RecurrentCache, restack
from mlx_fill.server.engine.stock.scores import score_bytes
from mlx_fill.server.engine.stock.window import UNDO_TOKENS
from mlx_fill.server.engine.vision import passes
from mlx_fill.server.engine.vision.family import Family
from mlx_fill.server.engine.vision.tower import Tower
from mlx_fill.server.values.input import Tile

__all__ = ["UNDO_TOKENS", "Model", "Output", "Segment"]

logger = logging.getLogger(__name__)

Ids = tuple[int, ...]

_PROBE = (5, 6, 7, 8)
_OTHER = (11, 12, 13)
# A wider segment runs its recurrent layers alone, rather than pad all others to its width.
_STACKED_TOKENS = 8


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's part of a pass."""

    cache: Cache
    tokens: mx.array
    logits: int  # How many of the last tokens need them.
    room_tokens: int = 0  # The length that the cache is known to reach, so that it grows only once.
    tiles: Sequence[Tile] = ()  # All of the sequence's images.
    features: Mapping[Tile, mx.array] = field(default_factory=dict)  # Of the tiles that it overlaps.


@dataclass(frozen=True, slots=True)
class Output:
    """What a pass gives for one segment. Nothing in it is evaluated yet."""

    logits: mx.array
    _hidden: mx.array | None  # Of the whole pass.
    _place: slice

    @property
    def hidden(self) -> mx.array | None:
        """Every token's state after the final norm, unless the architecture does not show it."""
        return None if self._hidden is None else self._hidden[self._place]


class Model:
    def __init__(
        self,
        module: nn.Module,
        kv_bits: int | None = None,
        may_pack: bool = True,
        family: Family | None = None,
    ) -> None:
        """`family` is that of a model that sees."""
        self._module = module
        self.tower = Tower(family, module) if family else None
        self._kv_bits = kv_bits
        self._packer = Packer(module)
        self.shortcuts = Shortcuts()
        self.packs = self.undoes = False
        probe = self.new_cache()
        self._recurrent = [at for at, layer in enumerate(probe.layers) if isinstance(layer, RecurrentCache)]
        try:
            expected = self._plainly(_PROBE, probe)
            mx.eval(expected, probe.arrays())
        except Exception as error:
            how = "with --kv-bits" if kv_bits else "as it was loaded"
            raise UserError(f"This model cannot run {how} ({type(error).__name__}: {error}).") from error
        self.width: int = expected.shape[-1]  # The number of logits.
        # Attention's scratch memory for each pair of a new token and a context token, in a wide pass.
        self.score_bytes = score_bytes(module, probe.layers)
        self.footprint = footprint(probe.layers, partial(self._grown, probe))
        self._find_abilities(expected, may_pack)

    @property
    def added_bytes(self) -> int:
        """What it has loaded or kept since start-up, which the ledger counts."""
        return self.tower.nbytes if self.tower else 0

    def new_cache(self) -> Cache:
        return Cache(*states.new_layers(self._module, self._kv_bits))

    def forward(self, segments: Sequence[Segment]) -> list[Output]:
        """A segment with images runs alone, since it has embeddings, positions and masks of its own."""
        shares = [self.packs and not segment.features for segment in segments]
        together = iter(self._pass(list(compress(segments, shares))) if any(shares) else ())
        return [
            next(together) if share else self._pass([s])[0] for s, share in zip(segments, shares, strict=True)
        ]

    def _pass(self, segments: Sequence[Segment]) -> list[Output]:
        kinds = [self._kind(segment, number) for number, segment in enumerate(segments)]
        order = sorted(range(len(segments)), key=kinds.__getitem__)
        groups = [[segments[number] for number in alike] for _, alike in groupby(order, kinds.__getitem__)]
        outputs = dict(zip(order, self._grouped_pass(groups), strict=True))
        return [outputs[number] for number in range(len(segments))]

    def _kind(self, segment: Segment, number: int) -> tuple[int, int]:
        """Segments of one kind run their recurrent layers together. Those too wide to undo sort last."""
        width = segment.tokens.size
        if self.shortcuts.stacks and segment.cache.length and width <= _STACKED_TOKENS:
            return 0, 0 if self.shortcuts.pads else width
        return 1 if width <= UNDO_TOKENS else 2, number

    def _grouped_pass(self, grouped: Sequence[Sequence[Segment]]) -> list[Output]:
        segments = [segment for group in grouped for segment in group]
        groups = groups_of([[segment.tokens.size for segment in group] for group in grouped])
        for at in self._recurrent:  # Before `begin_pass`, which would take the last pass's stacks apart.
            restack([segment.cache.layers[at] for segment in segments], groups, self.shortcuts.pads)
        ends = list(accumulate(segment.tokens.size for segment in segments))
        wanted = [
            at for part, end in zip(segments, ends, strict=True) for at in range(end - part.logits, end)
        ]
        places = None if len(wanted) == ends[-1] else mx.array(wanted or [0])
        with self._inputs(segments) as (tokens, embeddings, caches):
            logits, hidden = self._packer.forward(tokens, caches, groups, places, self.shortcuts, embeddings)
        outputs, first = [], 0
        for segment, end in zip(segments, ends, strict=True):
            width = segment.tokens.size
            segment.cache.length += width
            outputs.append(Output(logits[first : first + segment.logits], hidden, slice(end - width, end)))
            first += segment.logits
        return outputs

    def _inputs(self, segments: Sequence[Segment]) -> AbstractContextManager[passes.Inputs]:
        tokens = mx.concatenate([segment.tokens.astype(mx.int32) for segment in segments])
        caches = [segment.cache.begin_pass(segment.room_tokens) for segment in segments]
        if self.tower:
            family, first = self.tower.family, segments[0]
            if first.features:
                return passes.over_images(
                    family, self._module, caches[0], first.cache.length, tokens, first.tiles, first.features
                )
            caches = [
                passes.after_images(family, layers, segment.cache.length, segment.tiles)
                for segment, layers in zip(segments, caches, strict=True)
            ]
        return nullcontext((tokens, None, caches))

    def _grown(self, cache: Cache, tokens: int) -> list[states.Layer]:
        self._grouped_pass([[Segment(cache, mx.zeros(tokens, mx.int32), 0)]])
        return cache.layers

    def _find_abilities(self, expected: mx.array, may_pack: bool) -> None:
        def adopt(attempt: Callable[[Ids], mx.array], **shortcuts: bool) -> str:
            """Keeps the shortcuts if they work, and says why if they do not."""
            before, self.shortcuts = self.shortcuts, replace(self.shortcuts, **shortcuts)
            if cause := self._fault(attempt, expected):
                self.shortcuts = before
            return cause

        if self._packer.has_latents and (cause := adopt(self._in_halves, absorbs=True)):
            logger.warning(
                "This architecture expands its context for every guess (%s), which is slow.", cause
            )
        if cause := adopt(self._after_undo):
            logger.warning("This architecture cannot undo guesses (%s), so it gets none.", cause)
        self.undoes = not cause
        if not may_pack:
            return
        if cause := adopt(self._when_packed, joins_attention=True) and adopt(self._when_packed):
            logger.warning(
                "Sequences of this architecture cannot share a pass (%s), so batches are slower.", cause
            )
        self.packs = not cause
        if self._recurrent and self.packs and self.undoes and not adopt(self._when_stacked, stacks=True):
            adopt(self._when_stacked, pads=True)

    def _plainly(self, ids: Ids, cache: Cache) -> mx.array:
        return self._pass([Segment(cache, mx.array(ids), 2)])[0].logits

    def _in_halves(self, ids: Ids) -> mx.array:
        cache = self.new_cache()
        self._plainly(ids[:2], cache)
        return self._plainly(ids[2:], cache)

    def _after_undo(self, ids: Ids) -> mx.array:
        cache = self.new_cache()
        self._pass([Segment(cache, mx.array(ids[:2] + _OTHER), 0)])
        cache.rewind(2)
        return self._plainly(ids[2:], cache)

    def _when_packed(self, ids: Ids) -> mx.array:
        other, cache = self.new_cache(), self.new_cache()
        self._pass([Segment(other, mx.array(_OTHER), 0), Segment(cache, mx.array(ids[:2]), 0)])
        last = [Segment(other, mx.array(_OTHER[:1]), 1), Segment(cache, mx.array(ids[2:]), 2)]
        return self._pass(last)[1].logits

    def _when_stacked(self, ids: Ids) -> mx.array:
        other, cache = self.new_cache(), self.new_cache()
        self._pass([Segment(other, mx.array(_OTHER), 0), Segment(cache, mx.array(ids[:1]), 0)])
        self._pass([Segment(other, mx.array(_OTHER[:2]), 0), Segment(cache, mx.array((ids[1], ids[0])), 0)])
        # A state that padding has moved a little would pass for rounding, so this is checked exactly.
        if self.shortcuts.pads and not all(cache.layers[at].ignores_padding() for at in self._recurrent):
            raise ValueError("padding changes the recurrent state")
        cache.rewind(2)
        last = [Segment(other, mx.array(_OTHER), 1), Segment(cache, mx.array(ids[2:]), 2)]
        return self._pass(last)[1].logits

    def _fault(self, attempt: Callable[[Ids], mx.array], expected: mx.array) -> str:
        """Architectures are too many to trust, so each ability is tried against a plain pass."""
        # Half precision and quantised caches differ between a wide pass and two narrow ones.
        tolerance = 1e-3 if expected.dtype == mx.float32 and not self._kv_bits else 0.1
        for shift in range(3):  # Rounding can send a token to another expert; a real fault shows every time.
            ids = tuple(token + 10 * shift for token in _PROBE)
            wanted = (self._plainly(ids, self.new_cache()) if shift else expected).astype(mx.float32)
            try:
                error = mx.linalg.norm(attempt(ids) - wanted) / mx.linalg.norm(wanted - wanted.mean())
                if (error < tolerance).item():
                    return ""
            except Exception as failure:
                return repr(failure)
        return "the logits differ"
