"""The scratch memory of attention, which holds a score for each pair of tokens unless MLX fuses it."""

import io
from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache

from mlx_fill.server.engine.stock.latent import is_latent
from mlx_fill.server.engine.stock.states import Layer, arrays

_HEAD_COUNTS = ("n_heads", "num_heads", "num_attention_heads", "n_head", "n_q_heads")
_MANY_HEADS = 128  # For a model that does not say.
_WIDE_TOKENS = 256
_COPIES = 3  # The scores, their softmax, and either their masked form or MLA's positional scores.
_EXPANSION_COPIES = 2  # MLA's expanded context, shared among the fewest tokens for which it is expanded.
_MASK_BYTES = 1


def score_bytes(module: nn.Module, layers: Sequence[Layer]) -> int:
    """For each pair of a new token and a context token in a wide pass. `layers` hold a few tokens."""
    counts = [getattr(part, name, None) for part in module.modules() for name in _HEAD_COUNTS]
    heads = max((count for count in counts if isinstance(count, int)), default=_MANY_HEADS)
    # Layers run one after another, so the dearest one counts. A window's scores do not grow with the context.
    unfused = [
        array.itemsize
        for layer in layers
        if hasattr(layer, "offset") and not hasattr(layer, "max_size") and not _is_fused(layer)
        for array in arrays(layer)
        if mx.issubdtype(array.dtype, mx.floating)
    ]
    copies = _COPIES + _EXPANSION_COPIES * any(map(is_latent, module.modules()))
    return _MASK_BYTES + copies * heads * max(unfused, default=0)


def _is_fused(layer: Layer) -> bool:
    """MLX picks a kernel by device, head size and width as it builds the graph, so nothing has to run."""
    if type(layer) is not KVCache or layer.keys is None or layer.keys.shape != layer.values.shape:
        return False  # Quantised attention and MLA compute their scores in the open.
    x = mx.zeros((1, 1, _WIDE_TOKENS, layer.keys.shape[-1]), layer.keys.dtype)
    graph = io.StringIO()
    mx.export_to_dot(graph, mx.fast.scaled_dot_product_attention(x, x, x, scale=1.0, mask="causal"))
    return "Softmax" not in graph.getvalue()
