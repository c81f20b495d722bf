"""Runs a stock attention module once for several sequences, parting them only for the attention itself.

Each token becomes a batch row with its own position, a shape that mlx-lm's rotary embeddings take.
This builds far fewer operations than running the whole module for each sequence.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import scaled_dot_product_attention

from mlx_fill.server.engine.stock.each import Each, pick

_NAME = scaled_dot_product_attention.__name__


def joint_call(mixer: nn.Module) -> Callable[..., Any] | None:
    """The module's own code, with its one call to attention sent here. None if it makes no such call."""
    stock = type(mixer).__call__
    if not isinstance(stock, FunctionType) or _NAME not in stock.__code__.co_names:
        return None
    twin = FunctionType(
        stock.__code__, stock.__globals__ | {_NAME: _attend}, None, stock.__defaults__, stock.__closure__
    )
    twin.__kwdefaults__ = stock.__kwdefaults__
    return partial(_call, partial(twin, mixer))


class _Caches:
    """Stands in for one layer's cache."""

    def __init__(self, each: Each) -> None:
        self.each = each
        runs = zip(each.items, each.widths, strict=True)
        self.offset = mx.array([cache.offset + at for cache, width in runs for at in range(width)])

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Each, Each]:
        each = self.each
        parts = zip(each.items, _part(keys, each.widths), _part(values, each.widths), strict=True)
        all_keys, all_values = zip(*(cache.update_and_fetch(k, v) for cache, k, v in parts), strict=True)
        return Each(all_keys, each.widths), Each(all_values, each.widths)


def _call(twin: Callable[..., Any], x: mx.array, *args: Any, **kwargs: Any) -> Any:
    def adapt(value: Any) -> Any:
        is_cache = isinstance(value, Each) and hasattr(value.items[0], "update_and_fetch")
        return _Caches(value) if is_cache else value

    result = twin(
        x.swapaxes(0, 1), *map(adapt, args), **{name: adapt(value) for name, value in kwargs.items()}
    )
    return (result[0].swapaxes(0, 1), *result[1:]) if isinstance(result, tuple) else result.swapaxes(0, 1)


def _attend(
    queries: mx.array,
    keys: Each,
    values: Each,
    cache: _Caches | None,
    scale: float,
    mask: Any,
    **options: Any,
) -> mx.array:
    outputs = []
    for number, own in enumerate(_part(queries, keys.widths)):
        own_cache = cache and cache.each.items[number]
        output = scaled_dot_product_attention(
            own, keys.items[number], values.items[number], own_cache, scale, pick(number, mask), **options
        )
        outputs.append(_turn(output))
    return mx.concatenate(outputs)


def _part(x: mx.array, widths: Sequence[int]) -> list[mx.array]:
    """From (all tokens, heads, 1, size) to (1, heads, its tokens, size) for each sequence."""
    return [_turn(part) for part in mx.split(x, list(accumulate(widths[:-1])))]


def _turn(x: mx.array) -> mx.array:
    return x if x.shape[0] == x.shape[2] else x.swapaxes(0, 2)
