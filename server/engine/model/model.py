"""A loaded model behind one call: a pass over runs of tokens."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from mlx_fill.configs.errors import UserError
from mlx_fill.server.engine.cache.cache import Cache, trims
from mlx_fill.server.engine.stock.layers import WindowCache
from mlx_fill.server.engine.stock.packing import Packer

logger = logging.getLogger(__name__)

Ids = tuple[int, ...]

_PROBE = (5, 6, 7, 8)
_OTHER = (11, 12, 13)
UNDO_TOKENS = 256  # The widest run that can be undone; recording a wider one would hold too much memory.


@dataclass(frozen=True, slots=True)
class Run:
    cache: Cache
    tokens: mx.array
    rows: int  # How many of the last tokens need logits.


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
        self.width: int = expected.shape[-1]
        self._token_bytes, self._fixed_bytes = _footprint(probe)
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
        return Cache(make_prompt_cache(self._module), self._kv_bits)

    def cache_bytes(self, tokens: int) -> int:
        """An upper bound for a cache of this length, without checkpoints."""
        return self._fixed_bytes + self._token_bytes * tokens

    def tokens_within(self, budget_bytes: int) -> int:
        return max(0, budget_bytes - self._fixed_bytes) // max(1, self._token_bytes)

    def forward(self, runs: Sequence[Run]) -> list[mx.array]:
        """Each run's logits, not yet evaluated."""
        if self.packs or len(runs) == 1:
            return self._pass(runs)
        return [self._pass([run])[0] for run in runs]

    def _pass(self, runs: Sequence[Run]) -> list[mx.array]:
        widths = [run.tokens.size for run in runs]
        rows = [
            end - back
            for run, end in zip(runs, accumulate(widths), strict=True)
            for back in range(run.rows, 0, -1)
        ]
        logits = self._packer.forward(
            mx.concatenate([run.tokens.astype(mx.int32) for run in runs]),
            [run.cache.begin_pass() for run in runs],
            widths,
            [width <= UNDO_TOKENS for width in widths],
            None if len(rows) == sum(widths) else mx.array(rows or [0]),
        )
        for run, width in zip(runs, widths, strict=True):
            run.cache.length += width
        ends = accumulate(run.rows for run in runs)
        return [logits[end - run.rows : end] for run, end in zip(runs, ends, strict=True)]

    def _plainly(self, ids: Ids, cache: Cache) -> mx.array:
        return self._pass([Run(cache, mx.array(ids), 2)])[0]

    def _after_undo(self, ids: Ids) -> mx.array:
        cache = self.new_cache()
        self._pass([Run(cache, mx.array(ids[:2] + _OTHER), 0)])
        cache.rewind(2)
        return self._plainly(ids[2:], cache)

    def _when_packed(self, ids: Ids) -> mx.array:
        other, cache = self.new_cache(), self.new_cache()
        self._pass([Run(other, mx.array(_OTHER), 0), Run(cache, mx.array(ids[:2]), 0)])
        return self._pass([Run(other, mx.array(_OTHER[:1]), 1), Run(cache, mx.array(ids[2:]), 2)])[1]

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


def _footprint(cache: Cache) -> tuple[int, int]:
    """(bytes for each token, bytes whatever the length), from a cache that holds a few tokens."""
    per_token = fixed = 0
    for leaf in cache.leaves:
        if trims(leaf):
            per_token += leaf.nbytes // leaf.step
            fixed += leaf.nbytes
        elif isinstance(leaf, WindowCache):
            fixed += leaf.nbytes // leaf.keys.shape[2] * (leaf.max_size + 2 * leaf.step)
        else:
            fixed += leaf.nbytes
    return per_token, fixed
