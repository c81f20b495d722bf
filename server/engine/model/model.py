"""A loaded model behind one call: a pass over segments of tokens."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.configs.errors import UserError
from mlx_fill.server.engine.cache.cache import Cache
from mlx_fill.server.engine.stock import states
from mlx_fill.server.engine.stock.packing import Packer
from mlx_fill.server.engine.stock.scores import score_bytes

logger = logging.getLogger(__name__)

Ids = tuple[int, ...]

_PROBE = (5, 6, 7, 8)
_OTHER = (11, 12, 13)
UNDO_TOKENS = 256  # The widest segment that can be undone; recording a wider one would hold too much memory.


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's part of a pass."""

    cache: Cache
    tokens: mx.array
    logits: int  # How many of the last tokens need them.
    room_tokens: int = 0  # The length that the cache is known to reach, so that it grows only once.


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
    def __init__(self, module: nn.Module, kv_bits: int | None = None, may_pack: bool = True) -> None:
        self._module = module
        self._kv_bits = kv_bits
        self._packer = Packer(module)
        self.packs = self.undoes = False
        probe = self.new_cache()
        try:
            expected = self._plainly(_PROBE, probe)
            mx.eval(expected, probe.arrays())
        except Exception as error:
            how = "with --kv-bits" if kv_bits else "as it was loaded"
            raise UserError(f"This model cannot run {how} ({type(error).__name__}: {error}).") from error
        self.width: int = expected.shape[-1]  # The number of logits.
        self.footprint = states.footprint(probe.layers)
        # Attention's scratch memory for each pair of a new token and a context token, in a wide pass.
        self.score_bytes = score_bytes(module, probe.layers)
        if cause := self._fault(self._after_undo, expected):
            logger.warning("This architecture cannot undo guesses (%s), so it gets none.", cause)
        self.undoes = not cause
        for joins_attention in (True, False) if may_pack else ():
            self._packer.joins_attention = joins_attention
            if not (cause := self._fault(self._when_packed, expected)):
                self.packs = True
                break
        if may_pack and not self.packs:
            logger.warning(
                "Sequences of this architecture cannot share a pass (%s), so batches are slower.", cause
            )

    def new_cache(self) -> Cache:
        return Cache(*states.new_layers(self._module, self._kv_bits))

    def forward(self, segments: Sequence[Segment]) -> list[Output]:
        if self.packs or len(segments) == 1:
            return self._pass(segments)
        return [self._pass([segment])[0] for segment in segments]

    def _pass(self, segments: Sequence[Segment]) -> list[Output]:
        widths = [segment.tokens.size for segment in segments]
        ends = list(accumulate(widths))
        wanted = [
            at for part, end in zip(segments, ends, strict=True) for at in range(end - part.logits, end)
        ]
        logits, hidden = self._packer.forward(
            mx.concatenate([segment.tokens.astype(mx.int32) for segment in segments]),
            [segment.cache.begin_pass(segment.room_tokens) for segment in segments],
            widths,
            [width <= UNDO_TOKENS for width in widths],
            None if len(wanted) == ends[-1] else mx.array(wanted or [0]),
        )
        outputs, first = [], 0
        for segment, width, end in zip(segments, widths, ends, strict=True):
            segment.cache.length += width
            outputs.append(Output(logits[first : first + segment.logits], hidden, slice(end - width, end)))
            first += segment.logits
        return outputs

    def _plainly(self, ids: Ids, cache: Cache) -> mx.array:
        return self._pass([Segment(cache, mx.array(ids), 2)])[0].logits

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
