"""What a stock text model needs in order to read images. It takes embeddings, but no positions or masks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.stock.attention import turned
from mlx_fill.server.engine.stock.hooks import Call, holding, intercept

# The pass's positions, (axes, tokens), and the axis that each rotary frequency follows.
_GRID: ContextVar[tuple[mx.array, Sequence[int]] | None] = ContextVar("grid", default=None)


def token_table(model: nn.Module) -> nn.Module:
    return next(module for name, module in model.named_modules() if name.endswith(".embed_tokens"))


class _View:
    """Stands in for an attention layer's cache during one pass."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class _Shifted(_View):
    def __init__(self, layer: Any, shift: int) -> None:
        super().__init__(layer)
        self.offset = layer.offset + shift


class _Opened(_View):
    def __init__(self, layer: Any, pairs: mx.array, only_in_windows: bool) -> None:
        super().__init__(layer)
        self._pairs = pairs
        self._only_in_windows = only_in_windows

    def make_mask(self, tokens: int, return_array: bool = False, window_size: int | None = None) -> Any:
        if self._only_in_windows and window_size is None:
            return self._layer.make_mask(tokens, return_array=return_array, window_size=None)
        causal = self._layer.make_mask(tokens, return_array=True, window_size=window_size)
        return causal | mx.pad(self._pairs, [(0, 0), (causal.shape[-1] - tokens, 0)])


def shifted(layers: list[Any], shift: int) -> list[Any]:
    """Caches under which attention takes each new token to stand `shift` positions further on."""
    return [_Shifted(layer, shift) if hasattr(layer, "update_and_fetch") else layer for layer in layers]


def opened(layers: list[Any], pairs: mx.array, only_in_windows: bool) -> list[Any]:
    """Caches under which token i of the pass also sees token j wherever `pairs[i, j]`."""
    return [_Opened(layer, pairs, only_in_windows) for layer in layers]


@contextmanager
def on_grid(model: nn.Module, positions: mx.array, axes: Sequence[int]) -> Iterator[None]:
    """Inside the block, a pass of one segment rotates frequency f by `positions[axes[f]]`."""
    for name, module in model.named_modules():
        if name.endswith(".rope"):
            intercept(module, _rotate)
    with holding(_GRID, (positions, axes)):
        yield


def _rotate(stock: Call, rope: nn.Module, x: mx.array, *args: Any, **kwargs: Any) -> Any:
    """The module's own code rotates once for each axis, so whatever scaling it has still holds."""
    if (grid := _GRID.get()) is None:
        return stock(rope, x, *args, **kwargs)
    positions, axes = grid
    by_time, by_row, by_column = (turned(stock(rope, turned(x)[:], offset=along)) for along in positions)
    axis = mx.array([*axes, *axes, *[0] * (x.shape[-1] - 2 * len(axes))])  # Dimension f pairs with f + half.
    return mx.where(axis == 0, by_time, mx.where(axis == 1, by_row, by_column))
