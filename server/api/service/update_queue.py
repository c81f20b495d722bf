"""One request's updates, carried from the engine's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.limits import LIMITS
from mlx_fill.server.values.generation import Update


class UpdateQueue:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._updates: deque[Update] = deque()
        self._wake = asyncio.Event()
        self._wake_pending = False
        self._error: ApiError | None = None
        self._cancel: Callable[[], None] | None = None

    def attach(self, cancel: Callable[[], None]) -> None:
        self._cancel = cancel
        if self._error:
            self.cancel()

    def deliver(self, update: Update) -> None:
        """Runs on the engine's thread. A burst of updates wakes the loop once."""
        if self._error:
            return
        self._updates.append(update)
        with suppress(RuntimeError):  # The loop has closed.
            if len(self._updates) > LIMITS.unread_steps:
                message = f"The client fell behind by over the limit 'unread_steps' of {LIMITS.unread_steps}."
                self._loop.call_soon_threadsafe(self.abort, ApiError(408, message, code="slow_client"))
            elif not self._wake_pending:
                self._wake_pending = True
                self._loop.call_soon_threadsafe(self._wake.set)

    async def take(self, patience_seconds: float) -> list[Update]:
        """All that has arrived, which is nothing if patience runs out. Raises the error of `abort`."""
        if not self._wake.is_set():
            timer = self._loop.call_later(patience_seconds, self._wake.set)
            try:
                await self._wake.wait()
            finally:
                timer.cancel()
        self._wake.clear()
        self._wake_pending = False
        if error := self._error:
            # A new one, since a stored error's traceback would keep the whole request from being freed.
            raise ApiError(error.status, str(error), error.param, error.code)
        return [self._updates.popleft() for _ in range(len(self._updates))]

    def abort(self, error: ApiError) -> None:
        self._error = self._error or error
        self._updates.clear()
        self._wake.set()
        self.cancel()

    def cancel(self) -> None:
        cancel, self._cancel = self._cancel, None
        if cancel:
            cancel()
