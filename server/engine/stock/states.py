"""What the engine does with one layer's cache, whichever of mlx-lm's classes it is."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import (
    ArraysCache,
    CacheList,
    KVCache,
    QuantizedKVCache,
    RotatingKVCache,
    make_prompt_cache,
)

from mlx_fill.server.engine.stock.layers import RecurrentCache, WindowCache

__all__ = ["KVCache"]

Layer = Any  # One layer's cache. mlx-lm's classes share no type.
Nesting = tuple[int, ...]  # How many caches the model groups in each of its layers; 0 for a plain one.


@dataclass(frozen=True, slots=True)
class Footprint:
    """An upper bound on the memory of a sequence's cache, without checkpoints."""

    token_bytes: int
    fixed_bytes: int

    def bytes_for(self, tokens: int) -> int:
        return self.fixed_bytes + self.token_bytes * tokens

    def tokens_within(self, budget_bytes: int) -> int:
        return max(0, budget_bytes - self.fixed_bytes) // max(1, self.token_bytes)


def new_layers(module: nn.Module, kv_bits: int | None) -> tuple[list[Layer], Nesting]:
    stock = make_prompt_cache(module)
    nesting = tuple(len(layer.caches) if isinstance(layer, CacheList) else 0 for layer in stock)
    return [_adapt(layer, kv_bits) for layer in _flatten(stock)], nesting


def nested(layers: Sequence[Layer], nesting: Nesting) -> list[Any]:
    """The caches as the model takes them."""
    remaining = iter(layers)
    return [CacheList(*(next(remaining) for _ in range(n))) if n else next(remaining) for n in nesting]


def trims(layer: Layer) -> bool:
    """Whether it can be cut at any position."""
    return type(layer) in (KVCache, QuantizedKVCache)


def reserve(layer: Layer, tokens: int) -> None:
    """If the next pass has to grow the buffer, it grows to this length at once."""
    if trims(layer):
        layer.step = max(type(layer).step, tokens - layer.offset)


def rewound(layer: Layer, back: int) -> Layer:
    """The layer without the last `back` tokens of its last pass. The one given must not be used again."""
    if trims(layer) or isinstance(layer, WindowCache):
        layer.trim(back)
        return layer
    past = earlier(layer, back)
    forget_pass(layer)
    return past


def earlier(layer: Layer, back: int) -> Layer:
    """An independent copy of a layer that cannot be trimmed, as it stood `back` tokens ago."""
    if isinstance(layer, WindowCache | RecurrentCache):
        return layer.earlier(back)
    past = copy.deepcopy(layer)  # Copies arrays' handles, not their data.
    if back and not (past.is_trimmable() and past.trim(back) == back):
        raise ValueError(f"{type(layer).__name__} cannot go back")
    return past


def cut(layer: Layer, position: int) -> Layer:
    """An independent copy of a layer that trims. It shares the buffer until it is first written to."""
    twin = copy.copy(layer)
    if layer.keys is not None:
        twin.keys, twin.values = tree_map(lambda x: x[..., :position, :], (layer.keys, layer.values))
        twin.offset = position
    return twin


def forget_pass(layer: Layer) -> None:
    """Free what was kept to undo the last pass."""
    if isinstance(layer, RecurrentCache):
        layer.forget()


def arrays(layer: Layer) -> list[mx.array]:
    return [value for _, value in tree_flatten(layer.state) if isinstance(value, mx.array)]


def footprint(layers: Sequence[Layer]) -> Footprint:
    """From caches that hold a few tokens."""
    per_token = fixed = 0
    for layer in layers:
        if trims(layer):
            per_token += layer.nbytes // layer.step
            fixed += layer.nbytes
        elif isinstance(layer, WindowCache):
            fixed += layer.nbytes // layer.keys.shape[2] * (layer.max_size + 2 * layer.step)
        else:
            fixed += layer.nbytes
    return Footprint(per_token, fixed)


def _flatten(layers: Sequence[Any]) -> Iterator[Layer]:
    for layer in layers:
        yield from layer.caches if isinstance(layer, CacheList) else [layer]


def _adapt(layer: Layer, kv_bits: int | None) -> Layer:
    if type(layer) is RotatingKVCache and not layer.keep:
        return WindowCache(layer.max_size)
    if type(layer) is ArraysCache:
        return RecurrentCache(len(layer.cache))
    if type(layer) is KVCache and kv_bits:
        return QuantizedKVCache(bits=kv_bits)
    return layer
