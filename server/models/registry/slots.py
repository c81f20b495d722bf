"""A model's place in memory, a request's claim on it, and the choice of the models that make room."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from mlx_fill.server.values.listing import ModelState


class Closable(Protocol):
    def close(self) -> None:
        """Returns once the memory is given back."""


Resident = TypeVar("Resident", bound=Closable)


@dataclass(eq=False)
class Slot(Generic[Resident]):
    """One model's place. Only `Residency` changes it."""

    name: str
    load: Callable[[], Resident]
    size_bytes: int
    most_jobs: int  # That may run or wait.
    pinned: bool = False
    idle_seconds: float | None = None
    unload: Callable[[Resident], None] = lambda resident: resident.close()  # While the server goes on.
    has_stopped: Callable[[Resident], bool] = lambda _: False  # If so it is unloaded, and can load anew.

    state: ModelState = "unloaded"
    resident: Resident | None = None
    granted: set["Claim[Resident]"] = field(default_factory=set)
    used: float = 0.0  # When it was last granted, fell idle or failed.
    failure: str = ""


@dataclass(eq=False)
class Claim(Generic[Resident]):
    """Keeps its model loaded from when it is `ready` until it is released."""

    slot: Slot[Resident]
    jobs: int
    arrival: int
    _release: Callable[["Claim[Resident]"], None]
    ready: Future[Resident] = field(default_factory=Future)  # It may raise `ModelLoadError`.

    @property
    def name(self) -> str:
        return self.slot.name

    def release(self) -> None:
        """From any thread, at any time, and any number of times."""
        self._release(self)


def making_room(short_bytes: int, spare: Collection[Slot[Any]]) -> list[Slot[Any]] | None:
    """Those that must leave: idle before busy, and least recently used first. None if all are too few."""
    surplus = sum(slot.size_bytes for slot in spare) - short_bytes
    if surplus < 0:
        return None
    leaving = []
    for slot in sorted(spare, key=lambda slot: (bool(slot.granted), slot.used), reverse=True):
        if slot.size_bytes <= surplus:
            surplus -= slot.size_bytes
        else:
            leaving.append(slot)
    return leaving
