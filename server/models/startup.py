"""From settings to a registry whose first model is loaded. Importing this module imports MLX."""

import gc
import sys
from collections.abc import Sequence
from dataclasses import replace

from mlx_fill.configs.lineup import lineup
from mlx_fill.configs.settings import Settings
from mlx_fill.server.engine.cluster.ranks import Leader
from mlx_fill.server.engine.model import loading
from mlx_fill.server.models.kinds import Kind
from mlx_fill.server.models.registry.budget import divide
from mlx_fill.server.models.registry.found import Found, find
from mlx_fill.server.models.registry.registry import Registry

GPU_MODEL = "mlx-community/Qwen3.5-4B-MLX-4bit"
CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def default_model() -> str:
    return CPU_MODEL if loading.on_cpu() else GPU_MODEL


def start(settings: Settings, leader: Leader | None = None) -> Registry:
    offers = lineup(settings, default_model())
    total_gb = settings.total_memory_gb
    budget_bytes = int(total_gb * loading.GB) if total_gb else loading.device_bytes()
    # A model that has the device to itself needs no estimate: it takes what its weights turn out to leave.
    shares = len(offers) > 1 or total_gb is not None
    found = [find(offer, leader, is_first=offer is offers[0], shares_budget=shares) for offer in offers]
    calm_the_collector()  # What it freezes is never collected, so all weights come after this.
    registry = Registry(_with_rooms(found, budget_bytes) if shares else found, budget_bytes, leader)
    # A step takes the GIL back many times, and each time waits this long for a thread that is rendering.
    sys.setswitchinterval(0.0005)
    return registry


def calm_the_collector() -> None:
    """A collection stalls every stream, so it skips the tokenizer and the libraries, and runs less often.

    At Python's own threshold, collections take a third of the time in which a long history is read.
    """
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _with_rooms(found: Sequence[Found], budget_bytes: int) -> list[Found]:
    rooms = divide(budget_bytes, [one.demand() for one in found])
    held = [
        one.weight_bytes + (loading.cache_bytes(one.offer.settings, room) if one.kind is Kind.CHAT else 0)
        for one, room in zip(found, rooms, strict=True)
    ]
    # The wired limit is the process's, so whichever model loads must set the same.
    wired = {"wired_gb": min(sum(held), budget_bytes) / loading.GB}

    def placed(one: Found, room: int) -> Found:
        settings = one.offer.settings
        settings = settings.model_copy(update=wired) if settings.wired_gb is None else settings
        return replace(one, offer=replace(one.offer, settings=settings), room_bytes=room)

    return list(map(placed, found, rooms))
