"""Caches for a batch whose sequences are all of one length, which needs neither padding nor packing."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache

from mlx_fill.server.engine.stock.states import arrays


class Lockstep:
    def __init__(self, module: nn.Module) -> None:
        self.layers: list[Any] = make_prompt_cache(module)

    def arrays(self) -> list[mx.array]:
        return [array for layer in self.layers for array in arrays(layer)]

    def select(self, sequences: mx.array) -> None:
        """Keep these sequences, in this order. One that is named twice is copied."""

        def selected(value: Any) -> Any:
            return value[sequences] if isinstance(value, mx.array) and value.size else value

        for layer in self.layers:
            layer.state = tree_map(selected, layer.state)
            mx.eval(arrays(layer))  # A layer at a time, so that no two copies of all exist.
