"""Runs a stock attention module once for several sequences, parting them only for the attention itself.

The module gets the pass as a batch of single tokens, each with its own position, a shape that mlx-lm's
rotary embeddings take. This builds far fewer operations than running it whole for each sequence.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import scaled_dot_product_attention

from mlx_fill.server.engine.stock.each import Each, Group, pick
from mlx_fill.server.engine.stock.hooks import Call, with_attention


def can_join(stock: Call) -> bool:
    return with_attention(stock, _attend) is not None


def joint_call(stock: Call, module: nn.Module, x: mx.array, *args: Any, **kwargs: Any) -> Any:
    def adapt(value: Any) -> Any:
        is_cache = isinstance(value, Each) and hasattr(value.items[0], "update_and_fetch")
        return _Caches(value) if is_cache else value

    twin = with_attention(stock, _attend) or stock
    result = twin(
        module, x.swapaxes(0, 1), *map(adapt, args), **{name: adapt(value) for name, value in kwargs.items()}
    )
    return (result[0].swapaxes(0, 1), *result[1:]) if isinstance(result, tuple) else result.swapaxes(0, 1)


class _Caches:
    """Stands in for one layer's cache."""

    def __init__(self, each: Each) -> None:
        self.each = each
        pairs = zip(each.items, each.groups, strict=True)
        self.offset = mx.array([cache.offset + at for cache, group in pairs for at in range(group.width)])

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Each, Each]:
        caches, groups = self.each.items, self.each.groups
        parts = zip(caches, _parts(keys, groups), _parts(values, groups), strict=True)
        all_keys, all_values = zip(*(cache.update_and_fetch(k, v) for cache, k, v in parts), strict=True)
        return Each(all_keys, groups), Each(all_values, groups)


def _attend(
    queries: mx.array,
    keys: Each,
    values: Each,
    cache: _Caches | None,
    scale: float,
    mask: Any,
    **options: Any,
) -> mx.array:
    masks = mask.items if isinstance(mask, Each) else [mask]
    plain = isinstance(keys.items[0], mx.array) and all(x is None for x in (*masks, *options.values()))
    if plain and len(queries) == len(keys.items) and mx.default_device() == mx.Device(mx.cpu):
        return _attend_unfused(queries * scale, keys.items, values.items)
    outputs = []
    for number, own in enumerate(_parts(queries, keys.groups)):
        own_cache = cache and cache.each.items[number]
        output = scaled_dot_product_attention(
            own, keys.items[number], values.items[number], own_cache, scale, pick(number, mask), **options
        )
        outputs.append(turned(output))
    return mx.concatenate(outputs)


def _attend_unfused(queries: mx.array, keys: Sequence[mx.array], values: Sequence[mx.array]) -> mx.array:
    """One token for each sequence, on a CPU. MLX has no kernel for attention there, and spells it out in
    about ten operations for each sequence, which read the keys anew for every head that shares them.
    """
    count, heads, _, size = queries.shape
    by_key_head = mx.split(queries.reshape(count, keys[0].shape[1], -1, size), count)
    outputs = [
        mx.softmax(q @ k.swapaxes(2, 3), axis=-1, precise=True) @ v
        for q, k, v in zip(by_key_head, keys, values, strict=True)
    ]
    return mx.concatenate(outputs).reshape(count, heads, 1, -1)


def _parts(x: mx.array, groups: Sequence[Group]) -> list[mx.array]:
    """From (all tokens, heads, 1, size) to (1, heads, its tokens, size) for each sequence."""
    return [turned(part) for part in mx.split(x, [group.start for group in groups[1:]])]


def turned(x: mx.array) -> mx.array:
    """Between a batch of single tokens, (tokens, heads, 1, size), and (1, heads, tokens, size)."""
    return x if x.shape[0] == x.shape[2] else x.swapaxes(0, 2)
