"""A cache as named NumPy arrays, which other threads may write to a file and read from one.

`layout` is JSON: the cache's length, each layer's state, and each checkpoint's position, mark and states. In
a state, an array is the string "NAME DTYPE", or "NAME DTYPE BLOCKS" if it is cut along its tokens into the
arrays NAME.0, NAME.1 and so on. Format 1 has only the first kind. Arrays are raw bytes, since NumPy has no
bfloat16.
"""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlx_fill.server.engine.cache.cache import Cache, Checkpoint
from mlx_fill.server.engine.stock.states import Layer, trims
from mlx_fill.server.values.generation import Mark

_BLOCK_TOKENS = 2048  # Each block has a checksum of its own, so a prefix can be read without the rest.


@dataclass(frozen=True, slots=True)
class _Bytes:
    data: np.ndarray
    dtype: str


@dataclass(frozen=True, slots=True)
class Prefix:
    """What a cache needs to go on from one position."""

    position: int
    mark: Mark | None  # Of the checkpoint that stood there.
    states: list[Any]  # One for each layer.


def pack(cache: Cache) -> dict[str, np.ndarray]:
    """The arrays share the cache's memory."""
    arrays: dict[str, np.ndarray] = {}

    def store(in_blocks: bool, value: Any) -> Any:
        if not isinstance(value, mx.array):
            return value
        name, dtype = str(len(arrays)), str(value.dtype).rpartition(".")[2]
        data = np.asarray(mx.contiguous(value).view(mx.uint8))
        if not in_blocks:
            arrays[name] = data
            return f"{name} {dtype}"
        starts = range(0, cache.length, _BLOCK_TOKENS)
        for number, start in enumerate(starts):
            arrays[f"{name}.{number}"] = data[..., start : min(start + _BLOCK_TOKENS, cache.length), :]
        return f"{name} {dtype} {len(starts)}"

    def described(layers: Sequence[Layer]) -> list[Any]:
        return [tree_map(partial(store, trims(layer)), layer.state) for layer in layers]

    layout = {
        "length": cache.length,
        "leaves": described(cache.layers),
        "checkpoints": [[p.position, p.mark.value, described(p.layers)] for p in cache.checkpoints],
    }
    return arrays | {"layout": np.frombuffer(json.dumps(layout).encode(), np.uint8)}


def read_prefix(arrays: Mapping[str, np.ndarray], position: int, trimming: Sequence[bool]) -> Prefix:
    """Reads only what that position needs, and does not touch MLX. `trimming` says which layers trim."""

    def fetch(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        name, dtype, *blocks = value.split()
        if not blocks:
            return _Bytes(arrays[name], dtype)
        needed = [arrays[f"{name}.{number}"] for number in range(-(-position // _BLOCK_TOKENS))]
        return _Bytes(np.concatenate(needed, axis=-2), dtype)

    layout = json.loads(arrays["layout"].tobytes())
    states, mark = layout["leaves"], None
    for at, kept_for, kept in layout["checkpoints"]:
        if at == position:
            others, mark = iter(kept), Mark(kept_for)
            states = [state if cuts else next(others) for state, cuts in zip(states, trimming, strict=True)]
    return Prefix(position, mark, tree_map(fetch, states))


def unpack(prefix: Prefix, empty: Cache) -> Cache:
    """Fill a new cache of the same model. The prefix is used up, so that there are never two copies of it."""

    def converted(value: Any) -> Any:
        return mx.array(value.data).view(getattr(mx, value.dtype)) if isinstance(value, _Bytes) else value

    for layer in empty.layers:
        layer.state = tree_map(converted, prefix.states.pop(0))
    empty.length = prefix.position
    if prefix.mark:
        stateful = tuple(copy.copy(layer) for layer in empty.layers if not trims(layer))
        empty.checkpoints = [Checkpoint(prefix.position, prefix.mark, stateful)]
    return empty.fork(prefix.position)
