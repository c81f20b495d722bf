"""Fetches what an engine runs, and gives the function that loads it on the engine's thread."""

import logging
from collections.abc import Callable
from functools import partial

from mlx_fill.configs.settings import Settings
from mlx_fill.server.engine.assembly import Weights
from mlx_fill.server.engine.cluster.ranks import Leader
from mlx_fill.server.engine.model import loading
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.models.drafters import fetch_drafter
from mlx_fill.server.models.hub import locate
from mlx_fill.server.models.sight import find_sight

logger = logging.getLogger(__name__)


def fetch_weights(name: str, settings: Settings, leader: Leader | None) -> Callable[[], Weights]:
    code = settings.trust_remote_code
    folder = locate(name, weights=True, code=code)
    load_drafter = fetch_drafter(name, folder, settings)
    sight = find_sight(folder, sharded=bool(settings.hosts))
    if sight and isinstance(sight, str):
        logger.warning("Images will reach %s only as notes, because %s.", name, sight)
    make_model = leader.model if leader else partial(Model, family=None if isinstance(sight, str) else sight)

    def load() -> Weights:
        module = loading.load_module(folder, code, sharded=leader is not None, adapter=settings.adapter_path)
        key = loading.fingerprint(folder, module, settings.kv_bits, adapter=settings.adapter_path)
        return Weights(module, key, load_drafter(module), make_model)

    return load
