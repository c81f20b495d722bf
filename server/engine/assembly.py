"""Puts the engine's parts together, from loaded weights and the settings. Runs on the engine's thread."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.nn as nn

from mlx_fill.configs.curves import MAC_CURVES
from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import EngineSettings
from mlx_fill.fill import planner
from mlx_fill.server.engine.cache.disk import DiskCache
from mlx_fill.server.engine.draft.small_model import Draft
from mlx_fill.server.engine.model import loading
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.step.admission import Admission
from mlx_fill.server.engine.step.guessing import Guessing
from mlx_fill.server.engine.step.scheduler import Scheduler

_DRAFT_SHARE = 0.2  # Of the cache budget.
_PADDING_TOKENS = 512  # Models with one tokenizer pad their logits differently.


@dataclass(frozen=True, slots=True)
class Weights:
    module: nn.Module
    key: str = ""  # Names the weights in the cache folder.
    draft: nn.Module | None = None
    make_model: Callable[[nn.Module, int | None], Model] = Model


@dataclass(frozen=True, slots=True)
class Parts:
    model: Model
    admission: Admission
    scheduler: Scheduler
    disk: DiskCache | None
    capacity_tokens: int  # The longest sequence that fits.


def assemble(weights: Weights, settings: EngineSettings) -> Parts:
    model = weights.make_model(weights.module, settings.kv_bits)
    budget = loading.claim_memory(settings)
    guessing = disk = None
    if settings.fill != "off" and model.undoes:
        draft_bytes = 0 if weights.draft is None else int(budget * _DRAFT_SHARE)
        guessing = _guessing(model, settings.cost_curve, weights.draft, draft_bytes)
        budget -= draft_bytes
    elif weights.draft is not None:
        raise UserError("--draft-model is of no use: this architecture cannot undo wrong guesses.")
    if (capacity_tokens := model.footprint.tokens_within(budget)) < 2:
        raise UserError("No memory is left for a prompt: use a smaller model, or set --memory-gb.")
    if folder := settings.cache_dir:
        disk = DiskCache(folder.expanduser(), weights.key, int(settings.cache_dir_gb * loading.GB), model)
    admission = Admission(model, budget, settings.max_batch, disk)
    scheduler = Scheduler(model, admission, settings.prefill_chunk, guessing)
    return Parts(model, admission, scheduler, disk, capacity_tokens)


def _guessing(model: Model, curve_name: str | None, draft: nn.Module | None, draft_bytes: int) -> Guessing:
    curve = MAC_CURVES.get(curve_name or "")
    seconds = loading.time_passes(model, (1,) if curve else planner.WIDTHS)
    costs = planner.FixedCosts(curve) if curve else planner.MeasuredCosts(seconds)
    if draft is None:
        return Guessing(costs, None)
    small = Model(draft)
    if abs(small.width - model.width) > _PADDING_TOKENS:
        raise UserError(f"The draft model has {small.width} tokens and the model has {model.width}.")
    # Half of its memory keeps finished conversations, and half is left to running ones.
    return Guessing(costs, Draft(small, draft_bytes // 2, seconds[0], loading.time_passes(small, (1,))[0]))
