"""A sliding window's cache, in a form that can go back within its last pass."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import RotatingKVCache

UNDO_TOKENS = 256  # The widest segment that can be undone; keeping more would hold too much memory.


class WindowCache(RotatingKVCache):  # type: ignore[misc]
    """A sliding window kept in order in a straight buffer, where a ring would overwrite what undo needs."""

    keys: Any
    values: Any
    offset: int
    _idx: int  # Where the next token goes.

    def __init__(self, max_size: int) -> None:
        super().__init__(max_size)
        self._start = 0  # The oldest token that the last pass attended to.

    @property
    def most_tokens(self) -> int:
        """The buffer never grows beyond this."""
        return int(self.max_size + UNDO_TOKENS + self.step)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        width, kept = keys.shape[2], min(self._idx, self.max_size - 1)
        if self.keys is None or self._idx + width > self.keys.shape[2]:
            self.keys, self.values = (
                self._moved(old, new, kept, width + self.step)
                for old, new in ((self.keys, keys), (self.values, values))
            )
            self._idx = kept
        self._start = self._idx - kept
        self.keys[..., self._idx : self._idx + width, :] = keys
        self.values[..., self._idx : self._idx + width, :] = values
        self._idx += width
        self.offset += width
        if self.keys.shape[2] <= self.most_tokens:
            return self.keys_and_values()
        seen = self.keys_and_values()
        self._shrink()
        # Until the smaller buffers are computed, they would keep the large ones alive.
        keys, values = mx.depends(list(seen), [self.keys, self.values])
        return keys, values

    def trim(self, n: int) -> int:
        self._check_reach(n)
        return int(super().trim(n))

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self.keys[..., self._start : self._idx, :], self.values[..., self._start : self._idx, :]

    def make_mask(self, N: int, window_size: int | None = None, return_array: bool = False) -> Any:
        window, kept = min(window_size or self.max_size, self.max_size), min(self._idx, self.max_size - 1)
        if kept + N > window or (return_array and N > 1):
            return create_causal_mask(N, kept, window_size=window)
        return "causal" if N > 1 else None

    def earlier(self, back: int) -> "WindowCache":
        self._check_reach(back)
        past = WindowCache(self.max_size)
        end = self._idx - back
        past.offset, past._idx = self.offset - back, min(end, self.max_size - 1)
        past.keys, past.values = (
            mx.contiguous(x[..., end - past._idx : end, :]) for x in (self.keys, self.values)
        )
        return past

    def _moved(self, old: mx.array | None, like: mx.array, kept: int, spare: int) -> mx.array:
        """A new buffer with the last `kept` tokens, and room for `spare` more."""
        batch, heads, _, size = like.shape
        room = mx.zeros((batch, heads, spare, size), like.dtype)
        return (
            room if old is None else mx.concatenate([old[..., self._idx - kept : self._idx, :], room], axis=2)
        )

    def _shrink(self) -> None:
        kept = min(self._idx, self.max_size - 1 + UNDO_TOKENS)
        self.keys, self.values = (self._moved(x, x, kept, self.step) for x in (self.keys, self.values))
        self._start, self._idx = 0, kept

    def _check_reach(self, back: int) -> None:
        if self._idx - back < min(self.offset - back, self.max_size - 1):
            raise ValueError("those tokens have left the window")
