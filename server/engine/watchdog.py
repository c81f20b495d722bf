"""Notices an engine that has stopped making progress."""

import threading
from collections.abc import Callable

_TICK_SECONDS = 0.25
_HURRIED_SECONDS = 5.0


class Watchdog:
    def __init__(self, stall_seconds: float, on_stall: Callable[[], None]) -> None:
        self._stall_seconds = stall_seconds
        self._on_stall = on_stall
        self._task: list[float] | None = None  # The seconds that the present work may take. New for each.
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def expect(self, seconds: float = 0.0) -> None:
        """The engine has made progress, and begins work that may take this long on top of the usual limit."""
        self._task = [seconds]

    def rest(self) -> None:
        self._task = None

    def hurry(self) -> None:
        """Someone is waiting for the process to end."""
        self._stall_seconds = min(self._stall_seconds, _HURRIED_SECONDS)

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        # Ticks are counted and no clock is read, so a process that was suspended or asleep has not stalled.
        watched, seconds = None, 0.0
        while not self._stopped.wait(_TICK_SECONDS):
            task = self._task
            watched, seconds = task, seconds + _TICK_SECONDS if task is watched else 0.0
            if task is not None and seconds > self._stall_seconds + task[0]:
                self._on_stall()
                return
