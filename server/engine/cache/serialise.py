"""A cache as named NumPy arrays, which another thread may write to a file."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlx_fill.server.engine.cache.cache import Cache, Checkpoint
from mlx_fill.server.engine.stock.states import trims
from mlx_fill.server.values.generation import Mark


def pack(cache: Cache) -> dict[str, np.ndarray]:
    """The arrays share the cache's memory. They are raw bytes, since NumPy has no bfloat16."""
    arrays: dict[str, np.ndarray] = {}

    def store(value: Any) -> Any:
        if not isinstance(value, mx.array):
            return value
        name = str(len(arrays))
        arrays[name] = np.asarray(mx.contiguous(value).view(mx.uint8))
        return f"{name} {str(value.dtype).rpartition('.')[2]}"

    layout = {
        "length": cache.length,
        "leaves": [tree_map(store, leaf.state) for leaf in cache.layers],
        "checkpoints": [
            [point.position, point.mark.value, [tree_map(store, state.state) for state in point.layers]]
            for point in cache.checkpoints
        ],
    }
    return arrays | {"layout": np.frombuffer(json.dumps(layout).encode(), np.uint8)}


def unpack(arrays: Mapping[str, np.ndarray], empty: Cache) -> Cache:
    """Fill a new cache of the same model."""

    def fetch(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        name, dtype = value.split()
        return mx.array(arrays[name]).view(getattr(mx, dtype))

    def filled(leaves: list[Any], states: list[Any]) -> list[Any]:
        leaves = copy.deepcopy(leaves)
        for leaf, state in zip(leaves, states, strict=True):
            leaf.state = tree_map(fetch, state)
        return leaves

    layout = json.loads(arrays["layout"].tobytes())
    stateful = [leaf for leaf in empty.layers if not trims(leaf)]
    empty.checkpoints = [
        Checkpoint(position, Mark(mark), tuple(filled(stateful, states)))
        for position, mark, states in layout["checkpoints"]
    ]
    empty.layers, empty.length = filled(empty.layers, layout["leaves"]), layout["length"]
    return empty
