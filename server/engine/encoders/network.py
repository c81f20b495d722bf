"""An encoder's weights, and one pass over them. All of it runs on the encoder's thread."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_fill.configs.files import read_json
from mlx_fill.server.engine.encoders import families
from mlx_fill.server.engine.encoders.batches import PaddedTexts
from mlx_fill.server.engine.encoders.readouts import Classified, Judged, Pooled, Readout
from mlx_fill.server.engine.model.loading import MOST_WIDENED_WEIGHTS
from mlx_fill.server.values.retrieval import Floats

_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU}


class Network:
    def __init__(self, folder: Path, readout: Readout) -> None:
        self._readout = readout
        self._module = families.load_family(folder, readout)
        self._dense = families.own_dense_layers(self._module)
        added = nn.Sequential()
        if isinstance(readout, Pooled) and not self._dense:
            added = nn.Sequential(*map(_load_dense, readout.dense_folders))
            self._dense = added.layers
        self.weight_bytes = _read_weights(self._module) + _read_weights(added)

    def run(self, texts: PaddedTexts) -> Floats:
        ids, mask = mx.array(texts.ids), mx.array(texts.mask)
        match self._readout:
            case Pooled():
                values = families.pooled_states(self._module, ids, mask, self._readout)
                for layer in self._dense:
                    values = layer(values)
            case Classified():
                values = self._module(ids, attention_mask=mask, token_type_ids=mx.array(texts.types)).logits
            case Judged():
                values = families.log_odds(self._module, ids, mask, self._readout)
        values = values.astype(mx.float32)
        mx.eval(values)  # A fault inside NumPy's conversion would end the process, and here it is raised.
        return np.array(values)


def _load_dense(folder: Path) -> nn.Module:
    """One of sentence-transformers' dense layers."""
    config = read_json(folder / "config.json")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS or config.get("use_residual"):
        raise ValueError(f"{folder.name} is not a linear layer followed by one of {', '.join(_ACTIVATIONS)}")
    layer = nn.Module()
    layer.linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    layer.load_weights(str(folder / "model.safetensors"))
    return nn.Sequential(layer.linear, _ACTIVATIONS[activation]())


def _read_weights(module: nn.Module) -> int:
    """Returns the bytes that they take."""
    floats = sum(array.size for array in _arrays(module) if mx.issubdtype(array.dtype, mx.floating))
    if floats <= MOST_WIDENED_WEIGHTS:
        module.set_dtype(mx.float32)
    for array in _arrays(module):  # One at a time, so that no two copies of all exist.
        mx.eval(array)
    return sum(array.nbytes for array in _arrays(module))


def _arrays(module: nn.Module) -> list[mx.array]:
    return [array for _, array in tree_flatten(module.parameters())]
