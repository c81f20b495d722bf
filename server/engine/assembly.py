"""Puts the engine's parts together, from loaded weights and the settings. Runs on the engine's thread."""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass

import mlx.nn as nn

from mlx_fill.configs.curves import MAC_CURVES
from mlx_fill.configs.settings import EngineSettings
from mlx_fill.fill.costs import WIDTHS, FixedCosts, MeasuredCosts
from mlx_fill.server.engine.cache.disk import DiskCache
from mlx_fill.server.engine.cache.folder import Fingerprint, Folder
from mlx_fill.server.engine.cache.prefixes import PrefixCache
from mlx_fill.server.engine.draft.making import DraftWeights, make_drafter
from mlx_fill.server.engine.ledger import Ledger
from mlx_fill.server.engine.model import loading
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.next_turns import NextTurns
from mlx_fill.server.engine.step.admission import Admission
from mlx_fill.server.engine.step.guessing import Guessing
from mlx_fill.server.engine.step.prefill import Chunking
from mlx_fill.server.engine.step.scheduler import Scheduler
from mlx_fill.server.engine.stock.states import trims

_GPU_CHUNK = 2048  # Mixtures of experts read faster up to here, and some fused attention needs 1,024 tokens.
_CPU_CHUNK = 512  # Wider is no faster there, and other requests wait longer.
_PATIENCE = 10  # A pass may take this many single steps for each of its tokens before it counts as stalled.


@dataclass(frozen=True, slots=True)
class Weights:
    module: nn.Module
    fingerprint: Fingerprint = Fingerprint("")  # noqa: RUF009
    draft: DraftWeights | None = None
    make_model: Callable[[nn.Module, int | None], Model] = Model


@dataclass(frozen=True, slots=True)
class Parts:
    model: Model
    admission: Admission
    scheduler: Scheduler
    prefixes: PrefixCache
    disk: DiskCache | None
    next_turns: NextTurns
    capacity_tokens: int  # The longest sequence that fits.
    drafter: str  # Its description, if there is one.


def assemble(
    weights: Weights, settings: EngineSettings, expect: Callable[[float], None], room_bytes: int | None
) -> Parts:
    """`expect` is told how many seconds each long piece of work may take, as it begins."""
    model = weights.make_model(weights.module, settings.kv_bits)
    guesses, curve = settings.fill != "off" and model.undoes, MAC_CURVES.get(settings.cost_curve or "")
    seconds = loading.time_passes(model, WIDTHS if guesses and not curve else (1,))
    drafter = make_drafter(model, weights.draft)
    guessing = Guessing(FixedCosts(curve) if curve else MeasuredCosts(seconds), drafter) if guesses else None
    gc.collect()  # What the checks and timings left would count as weights.

    memory = loading.claim_memory(settings, room_bytes)
    footprint = model.footprint + drafter.footprint if drafter else model.footprint
    capacity_tokens = loading.capacity(footprint, memory.budget_bytes)
    prefixes, disk = PrefixCache(), _disk(model, weights.fingerprint, settings, expect)
    ledger = Ledger(memory.budget_bytes, footprint, prefixes, disk, lambda: model.added_bytes)
    chunking = _chunking(model, settings.prefill_chunk, memory.scratch_bytes)
    admission = Admission(model, ledger, prefixes, disk, chunking, settings.max_batch)
    admission.balance()
    scheduler = Scheduler(
        model, admission, chunking, guessing, lambda width: expect(_PATIENCE * seconds[0] * width)
    )
    described = drafter.description if drafter else ""
    return Parts(model, admission, scheduler, prefixes, disk, NextTurns(prefixes), capacity_tokens, described)


def _disk(
    model: Model, fingerprint: Fingerprint, settings: EngineSettings, expect: Callable[[float], None]
) -> DiskCache | None:
    if not settings.cache_dir:
        return None
    folder = Folder(settings.cache_dir.expanduser(), fingerprint, int(settings.cache_dir_gb * loading.GB))
    return DiskCache(folder, [trims(layer) for layer in model.new_cache().layers], expect)


def _chunking(model: Model, asked: int | None, scratch_bytes: int) -> Chunking:
    if asked:
        return Chunking(asked, sys.maxsize, model.undoes)
    most_scores = int(scratch_bytes / max(model.score_bytes, 1))
    return Chunking(_CPU_CHUNK if loading.on_cpu() else _GPU_CHUNK, most_scores, model.undoes)
