"""Decides which models are in memory. It knows their sizes and who uses them, and nothing of MLX.

A request claims its model, and is granted it once it is loaded. One thread does all loading and unloading.
"""

import gc
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from mlx_fill.configs.errors import UserError
from mlx_fill.server.models.registry.slots import Claim, Closable, Resident, Slot, making_room
from mlx_fill.server.values.generation import QueueFullError
from mlx_fill.server.values.listing import ModelLoadError

logger = logging.getLogger(__name__)

RETRY_SECONDS = 10  # After a failure. Clients try again at once, and each try could unload another model.
_TICK_SECONDS = 0.5  # Between two looks for models that are idle or have stopped.


@dataclass(frozen=True, slots=True)
class _Swap:
    leaving: Sequence[Slot[Any]]
    why: str
    coming: Slot[Any] | None = None


class Residency:
    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self._slots: list[Slot[Any]] = []
        self._waiting: list[Claim[Any]] = []  # Oldest first.
        self._arrivals = count()
        self._changed = threading.Condition()
        self._open = True
        self._thread = threading.Thread(target=self._main, name="residency", daemon=True)

    def open(self, slots: Sequence[Slot[Any]]) -> None:
        """Loads the first on this thread, and raises what that raises."""
        self._slots = list(slots)
        self._loaded(slots[0], slots[0].load())
        self._thread.start()

    def claim(self, slot: Slot[Resident], jobs: int = 1) -> Claim[Resident]:
        """Never waits. Raises `QueueFullError` or `ModelLoadError`."""
        with self._changed:
            if not self._open:
                raise ModelLoadError("The server is shutting down.")
            if slot.state == "failed" and time.monotonic() - slot.used < RETRY_SECONDS:
                raise ModelLoadError(slot.failure)
            if sum(claim.jobs for claim in slot.granted) + self.waiting_jobs(slot) + jobs > slot.most_jobs:
                raise QueueFullError(f"The queue of {slot.name} is full.")
            claim = Claim(slot, jobs, next(self._arrivals), self._release)
            claim.ready.set_running_or_notify_cancel()  # So that only `release` withdraws it.
            self._waiting.append(claim)
            grants, _ = self._plan()
            if self._waiting:
                self._changed.notify()
        _tell(grants)
        return claim

    def waiting_jobs(self, slot: Slot[Any]) -> int:
        with self._changed:
            return sum(claim.jobs for claim in self._waiting if claim.slot is slot)

    def fail(self, slot: Slot[Any], error: Exception) -> ModelLoadError:
        """Records why the model cannot load, and fails the claims that wait for it."""
        expected = isinstance(error, UserError)
        failure = f"{slot.name} failed to load. {error if expected else repr(error)}"
        logger.error("%s", failure, exc_info=None if expected else error)
        with self._changed:
            slot.state, slot.failure, slot.used = "failed", failure, time.monotonic()
            claims = self._take_waiting(slot)
        for claim in claims:
            claim.ready.set_exception(ModelLoadError(failure))
        return ModelLoadError(failure)

    def close(self) -> None:
        with self._changed:
            self._open, claims, self._waiting = False, self._waiting, []
            self._changed.notify()
        for claim in claims:
            claim.ready.set_exception(ModelLoadError("The server is shutting down."))
        self._thread.join()
        for slot in self._slots:
            resident, slot.resident, slot.state = slot.resident, None, "unloaded"
            if resident:
                resident.close()

    def _release(self, claim: Claim[Any]) -> None:
        # It grants nothing: an engine may call this with its lock held, and a grant submits jobs.
        with self._changed:
            if self._waiting:
                self._changed.notify()
            if claim in self._waiting:
                self._waiting.remove(claim)
            elif claim in (granted := claim.slot.granted):
                granted.remove(claim)
                if not granted:
                    claim.slot.used = time.monotonic()

    def _plan(self) -> tuple[list[Claim[Any]], _Swap | None]:
        """Grants what can be granted, oldest first, and finds the first swap that can start now."""
        free = self.budget_bytes - sum(s.size_bytes for s in self._slots if s.state in ("loading", "loaded"))
        wanted_by: dict[Slot[Any], int] = {}  # For a slot that must leave, the arrival that needs its room.
        grants, swaps, seen = [], [], set()
        for claim in list(self._waiting):
            slot = claim.slot
            if slot.resident:
                # While a reply from before the swap was wanted goes on, others may as well run beside it.
                may_join = slot not in wanted_by or any(c.arrival < wanted_by[slot] for c in slot.granted)
                if may_join and not slot.has_stopped(slot.resident):
                    self._waiting.remove(claim)
                    grants.append(_grant(claim))
            elif slot.state != "loading" and slot not in seen:
                seen.add(slot)
                spare = [s for s in self._slots if s.resident and not s.pinned and s not in wanted_by]
                if (leaving := making_room(slot.size_bytes - free, spare)) is None:
                    continue
                wanted_by |= dict.fromkeys(leaving, claim.arrival)
                # A later claim may have only what is free both before and after this swap.
                free = min(free, free + sum(s.size_bytes for s in leaving) - slot.size_bytes)
                if not any(s.granted for s in leaving):
                    swaps.append(_Swap(leaving, f"to make room for {slot.name}", slot))
        return grants, next(iter(swaps), None) or self._needless()

    def _needless(self) -> _Swap | None:
        for slot in self._slots:
            if slot.resident and not slot.granted:
                if slot.has_stopped(slot.resident):
                    return _Swap([slot], "since its engine has stopped")
                if slot.idle_seconds and not slot.pinned and time.monotonic() - slot.used > slot.idle_seconds:
                    return _Swap([slot], f"after {slot.idle_seconds:g} s without a request")
        return None

    def _main(self) -> None:
        while True:
            with self._changed:
                if not self._open:
                    return
                grants, swap = self._plan()
                if not (grants or swap):
                    self._changed.wait(_TICK_SECONDS)
                carry_out = self._begin(swap) if swap else None
            _tell(grants)
            if carry_out:
                carry_out()

    def _begin(self, swap: _Swap) -> Callable[[], None]:
        """Changes the states, under the lock. The slow part is returned, to be called outside it."""
        residents = [slot.resident for slot in swap.leaving if slot.resident]
        for slot in swap.leaving:
            slot.state, slot.resident = "unloaded", None
        if swap.coming:
            swap.coming.state = "loading"
        return partial(self._carry_out, swap, residents)

    def _carry_out(self, swap: _Swap, residents: Sequence[Closable]) -> None:
        for slot, resident in zip(swap.leaving, residents, strict=True):
            logger.info("Unloading %s %s", slot.name, swap.why)
            slot.unload(resident)
        if not swap.coming:
            return
        try:
            resident = swap.coming.load()
        except Exception as error:
            self.fail(swap.coming, error)
        else:
            self._loaded(swap.coming, resident)
            return
        gc.collect()  # The error's traceback held whatever had been loaded.

    def _loaded(self, slot: Slot[Resident], resident: Resident) -> None:
        """All who have waited get their turn, so that one swap serves as many as it can."""
        with self._changed:
            slot.state, slot.resident, slot.used = "loaded", resident, time.monotonic()
            grants = [_grant(claim) for claim in self._take_waiting(slot)]
        _tell(grants)

    def _take_waiting(self, slot: Slot[Any]) -> list[Claim[Any]]:
        claims = [claim for claim in self._waiting if claim.slot is slot]
        self._waiting = [claim for claim in self._waiting if claim.slot is not slot]
        return claims


def _grant(claim: Claim[Any]) -> Claim[Any]:
    claim.slot.granted.add(claim)
    claim.slot.used = time.monotonic()
    return claim


def _tell(grants: Sequence[Claim[Any]]) -> None:
    """Outside the lock, since callbacks run here. A claim may have been released, and its model gone."""
    for claim in grants:
        if resident := claim.slot.resident:
            claim.ready.set_result(resident)
