"""A model's vision tower, which is loaded when the first image needs it, and what it has computed lately."""

import mlx.core as mx
import mlx.nn as nn
from cachetools import LRUCache
from mlx.utils import tree_flatten

from mlx_fill.server.engine.stock.seeing import token_table
from mlx_fill.server.engine.vision.family import Family
from mlx_fill.server.values.input import Tile

# Features spare the tower when a history is read anew. Their room is this share of the text model's size.
_FEATURE_SHARE = 8
_LEAST_FEATURE_BYTES, _MOST_FEATURE_BYTES = 2**24, 2**30


class Tower:
    def __init__(self, family: Family, text_model: nn.Module) -> None:
        self.family = family
        self._dtype = token_table(text_model)(mx.array([0])).dtype
        self._module: nn.Module | None = None
        self._weight_bytes = 0
        room = min(max(_bytes_of(text_model) // _FEATURE_SHARE, _LEAST_FEATURE_BYTES), _MOST_FEATURE_BYTES)
        self._features: LRUCache[bytes, mx.array] = LRUCache(room, lambda features: features.nbytes)

    @property
    def nbytes(self) -> int:
        return self._weight_bytes + int(self._features.currsize)

    def known(self, tile: Tile) -> mx.array | None:
        return self._features.get(tile.key)

    def open(self) -> nn.Module:
        """From here on its weights count in `nbytes`, so that room can be made before `encode` reads them."""
        if self._module is None:
            whole, module = self.family.load(), nn.Module()
            for name in self.family.tower_parts:
                module[name] = whole[name]
            if mx.default_device() == mx.Device(mx.cpu):  # It has a BLAS only for float32.
                module.set_dtype(mx.float32)
            self._module, self._weight_bytes = module, _bytes_of(module)
        return self._module

    def encode(self, tile: Tile) -> mx.array:
        """The embeddings of the tile's slots, evaluated."""
        module = self.open()
        weights = [array for _, array in tree_flatten(module.parameters())]
        for array in weights:  # One at a time, so that no two copies of all exist.
            mx.eval(array)
        dtype = next(array.dtype for array in weights if mx.issubdtype(array.dtype, mx.floating))
        pixels = {
            name: mx.array(array).astype(dtype if array.dtype.kind == "f" else mx.int32)
            for name, array in tile.image.pixels(tile.number).items()
        }
        features = self.family.encode(module, pixels)
        features = features.reshape(len(tile.slots), features.shape[-1]).astype(self._dtype)
        mx.eval(features)
        if features.nbytes <= self._features.maxsize:
            self._features[tile.key] = features
        return features


def _bytes_of(module: nn.Module) -> int:
    return sum(array.nbytes for _, array in tree_flatten(module.parameters()))
