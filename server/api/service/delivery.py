"""Runs one exchange and sends its reply, streamed or whole."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlx_fill.configs.http import HttpSettings
from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.limits import LIMITS
from mlx_fill.server.api.http.wire import Json, json_response, server_sent
from mlx_fill.server.api.monitor.record import Record
from mlx_fill.server.api.service.update_queue import UpdateQueue
from mlx_fill.server.api.shared.dialect import Exchange
from mlx_fill.server.values.faults import trace_without_text
from mlx_fill.server.values.generation import Update

log = logging.getLogger(__name__)

FAREWELL_SECONDS = 2  # After the drain, for the last error events to go out.


class Delivery(Response):
    """Calls `release` once the response is over, however it ends."""

    def __init__(
        self,
        exchange: Exchange,
        updates: UpdateQueue,
        record: Record,
        settings: HttpSettings,
        release: Callable[[], None],
        start_sequel: Callable[[], Awaitable[None]] | None,
    ) -> None:
        super().__init__()
        self._writer = exchange.writer
        self._streams = exchange.stream
        self._ends_with_done = exchange.ends_with_done
        self._unfinished = set(range(exchange.conversation.total_choices))
        answer_form = exchange.conversation.grammar or exchange.conversation.answer
        self._grammar_param = answer_form.param if answer_form else "tools"
        self._updates = updates
        self._record = record
        self._settings = settings
        self._release = release
        self._start_sequel = start_sequel

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await (self._send_stream if self._streams else self._send_whole)(scope, receive, send)
        finally:
            self._release()
            # These hold the request, and a cancelled stream's traceback holds us until a garbage collection.
            del self._writer, self._start_sequel

    async def _send_stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = EventSourceResponse(
            self._events(),
            ping=0,
            send_timeout=LIMITS.unread_seconds,
            shutdown_grace_period=self._settings.drain_seconds + FAREWELL_SECONDS,
        )
        try:
            await response(scope, receive, send)
        except SendTimeoutError:
            self._record.outcome = "slow_client"

    async def _events(self) -> AsyncIterator[bytes]:
        named = self._writer.named
        try:
            async for frames in self._frames():
                yield server_sent(frames, named)
        except ApiError as error:
            yield server_sent(self._writer.fail(error), named)
        if self._ends_with_done:
            yield b"data: [DONE]\n\n"

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def abort_on_disconnect() -> None:
            await receive()  # The body has been read, so only a disconnect is left to come.
            self._updates.abort(ApiError(400, "The client disconnected.", code="disconnected"))

        watcher = asyncio.create_task(abort_on_disconnect())
        try:
            async for _ in self._frames():
                pass
            response = json_response(self._writer.whole())
        except ApiError as error:
            response = error.response(scope["path"])
        finally:
            watcher.cancel()
        await response(scope, receive, send)

    async def _frames(self) -> AsyncIterator[list[Json]]:
        """The reply's events, in one batch for all that is ready. Raises `ApiError`."""
        try:
            yield list(self._writer.open())
            while self._unfinished:
                yield await self._next_frames()
            if self._start_sequel:
                await self._start_sequel()
                self._unfinished.add(0)
            while self._unfinished:
                yield await self._next_frames()
            self._record.outcome = "ok"
            if frames := list(self._writer.close()):
                yield frames
        except ApiError as error:
            self._record.fail(error)
            self._updates.cancel()
            raise
        except Exception as error:
            # Once a stream is open, nothing further out can tell the client.
            log.error("Writing the reply %s failed: %s", self._writer.id, trace_without_text(error))
            failure = ApiError(500, "The server failed to write the reply.")
            self._record.fail(failure)
            raise failure from error

    async def _next_frames(self) -> list[Json]:
        frames: list[Json] = []
        deadline = time.monotonic() + self._settings.heartbeat_seconds
        while self._unfinished and not frames:
            if (patience := deadline - time.monotonic()) <= 0:
                return list(self._writer.idle())
            for update in await self._updates.take(patience):
                if update.choice not in self._unfinished:
                    continue
                if update.error is not None:
                    raise self._failure(update) from RuntimeError(update.error)
                self._record.note(update)
                if update.finish:
                    self._unfinished.remove(update.choice)
                frames += self._writer.write(update)
        return frames

    def _failure(self, update: Update) -> ApiError:
        if update.grammar_failed:
            return ApiError(400, str(update.error), self._grammar_param, "grammar_dead_end")
        return ApiError(500, str(update.error))
