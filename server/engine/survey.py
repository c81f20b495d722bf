"""Finds what prompts need to know about a model, without reading its weights."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import Settings
from mlx_fill.server.engine.cache.cache import Cache
from mlx_fill.server.engine.model import loading
from mlx_fill.server.engine.stock.footprint import footprint
from mlx_fill.server.engine.stock.states import Footprint, Layer, new_layers
from mlx_fill.server.engine.streams import own_streams

_PROBE_TOKENS = 4


def survey(folder: Path, settings: Settings) -> tuple[int, Footprint]:
    """The number of logits, and the size of a sequence's cache. Raises `UserError`."""

    @own_streams()
    def on_own_thread() -> tuple[int, Footprint]:
        module = loading.open_module(folder, settings.trust_remote_code, adapter=settings.adapter_path)
        return _shapes(module, settings.kv_bits)

    with ThreadPoolExecutor(1, "survey") as thread:
        return thread.submit(on_own_thread).result()


def _shapes(module: loading.Module, kv_bits: int | None) -> tuple[int, Footprint]:
    """Shapes are known as soon as a pass is built, so none is run."""
    cache = Cache(*new_layers(module, kv_bits))

    def logits(tokens: int) -> mx.array:
        built: mx.array = module(mx.zeros((1, tokens), mx.int32), cache=cache.begin_pass(0))
        return built

    def grow(tokens: int) -> list[Layer]:
        logits(tokens)
        return cache.layers

    try:
        return logits(_PROBE_TOKENS).shape[-1], footprint(cache.layers, grow)
    except Exception as error:
        how = " with --kv-bits" if kv_bits else ""
        raise UserError(f"This model cannot run{how} ({type(error).__name__}: {error}).") from error
