"""Multi-head latent attention (MLA) for short segments, without expanding the context.

MLA caches one small latent for each token. Attention either expands every cached latent to each head's key
and value, or *absorbs* those two projections into the new queries and outputs. mlx-lm absorbs only for a
single token, so a short segment goes through its code as a batch of single tokens that share one cache.
"""

import inspect
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_causal_mask, scaled_dot_product_attention
from mlx_lm.models.cache import CacheList

from mlx_fill.server.engine.stock.attention import turned
from mlx_fill.server.engine.stock.hooks import Call, with_attention


def is_latent(module: nn.Module) -> bool:
    return "embed_q" in module and "unembed_out" in module


def absorbing_is_cheaper(module: nn.Module, width: int, cache: Any) -> bool:
    """By the multiplications for one head."""
    context = _offset(cache) + width
    latent, expanded = module.kv_lora_rank, module.qk_nope_head_dim + module.v_head_dim
    absorbing = width * latent * expanded + width * context * 2 * latent
    expanding = context * latent * expanded + width * context * expanded
    return bool(absorbing < expanding)


def absorbed_call(stock: Call, module: nn.Module, x: mx.array, *args: Any, **kwargs: Any) -> Any:
    """`x` is (tokens, 1, size), and the other arguments are those for the segment as it was."""
    width = x.shape[0]
    given = inspect.signature(stock).bind(module, x, *args, **kwargs).arguments
    cache = given["cache"]
    rest = {name: _by_token(value, width) for name, value in list(given.items())[2:]}
    rest["mask"] = create_causal_mask(width, _offset(cache))[:, None, None]
    rest["cache"] = (
        CacheList(*(_OneCache(part, width) for part in cache.caches))
        if isinstance(cache, CacheList)
        else _OneCache(cache, width)
    )
    return (with_attention(stock, _attend) or stock)(module, x, **rest)


class _OneCache:
    """Stands in for the cache of a batch whose tokens follow one another in one sequence."""

    def __init__(self, cache: Any, width: int) -> None:
        vars(self).update(_cache=cache, offset=mx.arange(cache.offset, cache.offset + width))

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        return self._cache.update_and_fetch(turned(keys), turned(values))

    # Sparse attention reads and writes the cache's buffers, to have them evaluated.
    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._cache, name, value)


def _attend(
    queries: mx.array, keys: mx.array, values: mx.array, cache: Any, scale: float, mask: mx.array
) -> mx.array:
    """All heads and tokens attend to the same latents, so as one head they read them only once."""

    def as_one_head(x: mx.array) -> mx.array:
        return x.reshape(keys.shape[0], 1, -1, x.shape[-1])

    output: mx.array = scaled_dot_product_attention(
        as_one_head(queries), keys, values, None, scale, as_one_head(mask)
    )
    return output.reshape(queries.shape)


def _by_token(value: Any, width: int) -> Any:
    """A factor for each token, such as a scale that grows with the position, moves to the batch's axis."""
    is_factor = isinstance(value, mx.array) and value.shape[-2:] == (width, 1)
    return value.reshape(width, 1, 1, 1) if is_factor else value


def _offset(cache: Any) -> int:
    return int((cache[0] if isinstance(cache, CacheList) else cache).offset)
