"""One sequence's cache, across all layers: undo, checkpoints and forks."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, QuantizedKVCache, RotatingKVCache

from mlx_fill.server.engine.stock.layers import RecurrentCache, WindowCache, arrays, earlier
from mlx_fill.server.values.generation import Mark

_KEPT = {Mark.SECTION: 2}  # Checkpoints kept for one reason; the latest only, unless listed.
_INHERITED = (Mark.OPENING, Mark.QUESTION, Mark.FORK)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    position: int
    mark: Mark
    states: tuple[Any, ...]  # One for each layer that cannot be trimmed.

    @cached_property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self.states)


class Cache:
    """Attention over the whole context can be cut anywhere. Windows and recurrent state cannot:
    they go back only within the last pass, or to a checkpoint.
    """

    def __init__(self, stock: Sequence[Any], kv_bits: int | None = None) -> None:
        self._nesting = [len(layer.caches) if isinstance(layer, CacheList) else 0 for layer in stock]
        self.leaves = [_adapt(leaf, kv_bits) for leaf in _flatten(stock)]
        self._stateful = [at for at, leaf in enumerate(self.leaves) if not trims(leaf)]
        self.length = 0
        self.checkpoints: list[Checkpoint] = []

    @property
    def stateful(self) -> bool:
        return bool(self._stateful)

    def begin_pass(self) -> list[Any]:
        """The caches as the model takes them. The pass before can no longer be undone."""
        _forget(*self.leaves)
        leaves = iter(self.leaves)
        return [CacheList(*(next(leaves) for _ in range(n))) if n else next(leaves) for n in self._nesting]

    def arrays(self) -> list[mx.array]:
        return [array for leaf in self.leaves for array in arrays(leaf)]

    @property
    def nbytes(self) -> int:
        """Without checkpoints, which forks share."""
        return sum(leaf.nbytes for leaf in self.leaves)

    def rewind(self, position: int) -> None:
        """Undo tokens of the last pass."""
        if back := self.length - position:
            for at, leaf in enumerate(self.leaves):
                if trims(leaf) or isinstance(leaf, WindowCache):
                    leaf.trim(back)
                else:
                    self.leaves[at] = earlier(leaf, back)
                    _forget(leaf)
            self.length = position

    def forget_pass(self) -> None:
        """Free what was kept to undo the last pass."""
        _forget(*self.leaves)

    def checkpoint(self, position: int, mark: Mark) -> None:
        """Keep the state at a position within the last pass, or at its end."""
        if not self._stateful or not position:
            return
        states = tuple(earlier(self.leaves[at], self.length - position) for at in self._stateful)
        mx.async_eval([arrays(state) for state in states])
        stale = [old for old in self.checkpoints if old.mark is mark][::-1][_KEPT.get(mark, 1) - 1 :]
        self.checkpoints = [old for old in self.checkpoints if old not in stale]
        self.checkpoints.append(Checkpoint(position, mark, states))

    def drop_checkpoints(self) -> None:
        self.checkpoints = []

    def reach(self, shared: int) -> int:
        """The furthest position, up to `shared`, from which a fork can start."""
        if shared >= self.length or not self._stateful:
            return min(shared, self.length)
        return max((point.position for point in self.checkpoints if point.position <= shared), default=0)

    def fork(self, position: int) -> Self:
        """An independent cache at a position that `reach` gave."""
        twin = copy.copy(self)
        twin.length = position
        twin.checkpoints = [
            p
            for p in self.checkpoints
            if p.position == position or (p.position < position and p.mark in _INHERITED)
        ]
        twin.leaves = [_cut(leaf, position) if trims(leaf) else leaf for leaf in self.leaves]
        point = next((point for point in self.checkpoints if point.position == position), None)
        for number, at in enumerate(self._stateful):
            twin.leaves[at] = earlier(point.states[number] if point else self.leaves[at], 0)
        return twin


def trims(leaf: Any) -> bool:
    return type(leaf) in (KVCache, QuantizedKVCache)


def checkpoint_bytes(caches: Iterable[Cache]) -> int:
    """Each counts once, however many forks share it."""
    return sum(point.nbytes for point in {point for cache in caches for point in cache.checkpoints})


def _forget(*leaves: Any) -> None:
    for leaf in leaves:
        if isinstance(leaf, RecurrentCache):
            leaf.forget()


def _flatten(layers: Sequence[Any]) -> Iterator[Any]:
    for layer in layers:
        yield from layer.caches if isinstance(layer, CacheList) else [layer]


def _adapt(leaf: Any, kv_bits: int | None) -> Any:
    if type(leaf) is RotatingKVCache and not leaf.keep:
        return WindowCache(leaf.max_size)
    if type(leaf) is ArraysCache:
        return RecurrentCache(len(leaf.cache))
    if type(leaf) is KVCache and kv_bits:
        return QuantizedKVCache(bits=kv_bits)
    return leaf


def _cut(leaf: Any, position: int) -> Any:
    twin = copy.copy(leaf)
    if leaf.keys is not None:
        twin.keys, twin.values = tree_map(lambda x: x[..., :position, :], (leaf.keys, leaf.values))
        twin.offset = position
    return twin
