"""Layer caches that cannot be trimmed, in forms that can go back to any token of their last pass."""

import copy
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import ArraysCache, RotatingKVCache


class WindowCache(RotatingKVCache):  # type: ignore[misc]
    """A sliding window kept in order in a straight buffer, where a ring would overwrite what undo needs."""

    keys: Any
    values: Any
    offset: int
    _idx: int  # Where the next token goes.

    def __init__(self, max_size: int) -> None:
        super().__init__(max_size)
        self._start = 0  # The oldest token that the last pass attended to.

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        width, kept = keys.shape[2], min(self._idx, self.max_size - 1)
        if self.keys is None or self._idx + width > self.keys.shape[2]:
            self.keys, self.values = (
                self._moved(old, new, kept) for old, new in ((self.keys, keys), (self.values, values))
            )
            self._idx = kept
        self._start = self._idx - kept
        self.keys[..., self._idx : self._idx + width, :] = keys
        self.values[..., self._idx : self._idx + width, :] = values
        self._idx += width
        self.offset += width
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self.keys[..., self._start : self._idx, :], self.values[..., self._start : self._idx, :]

    def make_mask(self, N: int, window_size: int | None = None, return_array: bool = False) -> Any:
        window, kept = min(window_size or self.max_size, self.max_size), min(self._idx, self.max_size - 1)
        if kept + N > window or (return_array and N > 1):
            return create_causal_mask(N, kept, window_size=window)
        return "causal" if N > 1 else None

    def _moved(self, old: mx.array | None, new: mx.array, kept: int) -> mx.array:
        batch, heads, width, size = new.shape
        room = mx.zeros((batch, heads, width + self.step, size), new.dtype)
        return (
            room if old is None else mx.concatenate([old[..., self._idx - kept : self._idx, :], room], axis=2)
        )

    def earlier(self, back: int) -> "WindowCache":
        past = WindowCache(self.max_size)
        end = self._idx - back
        past.offset, past._idx = self.offset - back, min(end, self.max_size - 1)
        past.keys, past.values = (
            mx.contiguous(x[..., end - past._idx : end, :]) for x in (self.keys, self.values)
        )
        return past


class RecurrentCache(ArraysCache):  # type: ignore[misc]
    """Recurrent state. Going back reruns the layer, from the state before the pass, on fewer tokens."""

    cache: list[Any]

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.forget()

    def forget(self) -> None:
        self._before: list[Any] = []
        self._reruns: list[Callable[[RecurrentCache, int], object]] = []

    def record(self, rerun: Callable[["RecurrentCache", int], object]) -> None:
        """Call before the state changes. `rerun(cache, back)` repeats the change without its last tokens."""
        self._before = self._before or _handles(self.cache)
        self._reruns.append(rerun)

    def earlier(self, back: int) -> "RecurrentCache":
        past = RecurrentCache(len(self.cache))
        past.cache = _handles(self._before if back else self.cache)
        if back and not self._reruns:
            raise ValueError("the last pass was not recorded")
        for rerun in self._reruns if back else ():
            rerun(past, back)
        # A state is often a slice of the whole pass's activations, and would keep them all alive.
        past.cache = tree_map(lambda x: x if x is None else mx.contiguous(x), past.cache)
        return past


def _handles(state: list[Any]) -> list[Any]:
    # Assignment into an array changes it through every alias; a copied handle keeps the old value.
    return copy.deepcopy(state)
