"""Finds how much memory a sequence's cache takes, by its length."""

from collections.abc import Callable, Sequence

from mlx_lm.models.cache import ChunkedKVCache, KVCache

from mlx_fill.server.engine.stock.recurrent import RecurrentCache
from mlx_fill.server.engine.stock.states import Footprint, Layer, trims
from mlx_fill.server.engine.stock.window import UNDO_TOKENS, WindowCache

_STRIDE_TOKENS = 1024  # Between two looks at a cache whose class we do not know.


def footprint(layers: Sequence[Layer], grow: Callable[[int], Sequence[Layer]]) -> Footprint:
    """`layers` have had one short pass. `grow(tokens)` gives them after a further pass, unevaluated."""
    per_token = fixed = per_chunked_token = chunk = checkpoint = 0
    unknown = []
    for at, layer in enumerate(layers):
        if isinstance(layer, RecurrentCache):
            fixed += 2 * layer.nbytes  # To undo a pass, the state before it is kept too.
            checkpoint += layer.nbytes
        elif getattr(layer, "keys", ()) is None:
            continue  # The layer reads another's cache.
        elif trims(layer):
            per_token += layer.nbytes // layer.step
            fixed += layer.nbytes
        elif isinstance(layer, WindowCache):
            each = layer.nbytes // layer.keys.shape[2]
            fixed += each * layer.most_tokens
            checkpoint += each * layer.max_size
        elif isinstance(layer, ChunkedKVCache):
            each = layer.nbytes // layer.keys.shape[2]
            per_chunked_token, chunk = per_chunked_token + each, max(chunk, layer.chunk_size)
            fixed += each * (UNDO_TOKENS + layer.step)  # It drops old tokens only when the next pass starts.
        else:
            unknown.append(at)
    if unknown:
        # A size needs only shapes, so these passes are built and never run.
        first, second = (_bytes(grow(_STRIDE_TOKENS), unknown) for _ in range(2))
        slope = max(0, -((first - second) // _STRIDE_TOKENS))
        per_token += slope
        fixed += max(0, first - slope * _STRIDE_TOKENS) + slope * KVCache.step  # Buffers grow in steps.
    return Footprint(per_token, fixed, per_chunked_token, chunk, checkpoint)


def _bytes(layers: Sequence[Layer], places: Sequence[int]) -> int:
    return sum(layers[at].nbytes for at in places)
