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

from mlx_fill.server.engine.stock.recurrent import RecurrentCache
from mlx_fill.server.engine.stock.window import WindowCache

__all__ = ["KVCache"]

Layer = Any  # One layer's cache. mlx-lm's classes share no type.
Nesting = tuple[int, ...]  # How many caches the model groups in each of its layers; 0 for a plain one.


@dataclass(frozen=True, slots=True)
class Footprint:
    """An upper bound on the memory of a sequence's cache, without checkpoints."""

    token_bytes: int
    fixed_bytes: int
    # Layers that attend within a chunk of the context stop growing at the chunk's length.
    chunked_token_bytes: int = 0
    chunk_tokens: int = 0
    checkpoint_bytes: int = 0  # Of one checkpoint, as far as the layers' classes are known.

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            self.token_bytes + other.token_bytes,
            self.fixed_bytes + other.fixed_bytes,
            self.chunked_token_bytes + other.chunked_token_bytes,
            max(self.chunk_tokens, other.chunk_tokens),
            self.checkpoint_bytes + other.checkpoint_bytes,
        )

    def bytes_for(self, tokens: int) -> int:
        chunked = self.chunked_token_bytes * min(tokens, self.chunk_tokens)
        return self.fixed_bytes + self.token_bytes * tokens + chunked

    def tokens_within(self, budget_bytes: int) -> int:
        if (beyond := budget_bytes - self.bytes_for(self.chunk_tokens)) >= 0:
            return self.chunk_tokens + beyond // max(1, self.token_bytes)
        return max(0, budget_bytes - self.fixed_bytes) // max(1, self.token_bytes + self.chunked_token_bytes)


def new_layers(module: nn.Module, kv_bits: int | None) -> tuple[list[Layer], Nesting]:
    stock = make_prompt_cache(module)
    nesting = tuple(len(layer.caches) if isinstance(layer, CacheList) else 0 for layer in stock)
    return [_adapt(layer, kv_bits) for layer in _flatten(stock)], nesting


def nested(layers: Sequence[Layer], nesting: Nesting) -> list[Any]:
    """The caches as the model takes them."""
    remaining = (layer.stack if isinstance(layer, RecurrentCache) else layer for layer in layers)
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
    if trims(layer) or isinstance(layer, WindowCache | RecurrentCache):
        layer.trim(back)
        return layer
    return earlier(layer, back)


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
    """Free what was kept to undo the last pass, and any memory that is shared with its other sequences."""
    if isinstance(layer, RecurrentCache):
        layer.forget()


def arrays(layer: Layer) -> list[mx.array]:
    """What to evaluate, so that the layer holds on to no graph."""
    if isinstance(layer, RecurrentCache):
        return layer.stack.arrays()
    return [value for _, value in tree_flatten(layer.state) if isinstance(value, mx.array)]


def _flatten(layers: Sequence[Any]) -> Iterator[Layer]:
    for layer in layers:
        yield from layer.caches if isinstance(layer, CacheList) else [layer]


def _adapt(layer: Layer, kv_bits: int | None) -> Layer:
    if type(layer) is RotatingKVCache and not layer.keep:
        return WindowCache(layer.max_size)
    if type(layer) is ArraysCache:
        return RecurrentCache(layer.cache)
    if type(layer) is KVCache and kv_bits:
        return QuantizedKVCache(bits=kv_bits)
    return layer
