"""The path that every POST takes: read, validate and start off the event loop, then reply."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from mlx_fill.configs.http import HttpSettings
from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.body import BodyReader, validate
from mlx_fill.server.api.http.wire import Json, json_response
from mlx_fill.server.api.monitor.monitor import Monitor, Record
from mlx_fill.server.api.service.backend import Backend
from mlx_fill.server.api.service.delivery import Delivery
from mlx_fill.server.api.service.update_queue import UpdateQueue
from mlx_fill.server.api.shared.dialect import Exchange
from mlx_fill.server.api.shared.fields import Body
from mlx_fill.server.values.conversation import Conversation, RequestError
from mlx_fill.server.values.generation import QueueFullError, Started

log = logging.getLogger(__name__)

AnyBody = TypeVar("AnyBody", bound=Body)


class Service:
    def __init__(self, backend: Backend, settings: HttpSettings) -> None:
        self.backend = backend
        self.settings = settings
        self.monitor = Monitor(backend)
        self._bodies = BodyReader()
        self._open: set[UpdateQueue] = set()

    async def generate(
        self, request: Request, model: type[AnyBody], prepare: Callable[[AnyBody], Exchange]
    ) -> Response:
        record, updates = Record(request.scope["path"]), UpdateQueue()

        def start(conversation: Conversation) -> Started:
            if not self.backend.healthy():
                raise ApiError(503, "The engine has stopped.")
            started = self.backend.start(conversation, updates.deliver)
            updates.attach(started.cancel)
            return started

        def begin(data: bytes) -> Exchange:
            exchange = prepare(validate(model, data))
            exchange.on_start(start(exchange.conversation))
            return exchange

        async def go_on(sequel: Callable[[], Conversation]) -> None:
            try:
                await run_in_threadpool(lambda: start(sequel()))
            except Exception as cause:
                raise _as_api_error(cause, model.own_words) from None

        def release() -> None:
            updates.cancel()
            self._open.discard(updates)
            self.monitor.end(record)

        self._open.add(updates)
        try:
            with self._refusals(record.endpoint, model):
                async with self._bodies.read(request) as data:
                    exchange = await run_in_threadpool(begin, data)
        except BaseException:
            self._open.discard(updates)
            raise
        record.id, record.choices_per_prompt = exchange.writer.id, exchange.conversation.choices
        self.monitor.begin(record)
        start_sequel = partial(go_on, exchange.sequel) if exchange.sequel else None
        return Delivery(exchange, updates, record, self.settings, release, start_sequel)

    async def compute(
        self, request: Request, model: type[AnyBody], answer: Callable[[AnyBody], Json]
    ) -> Response:
        """For the endpoints that generate nothing."""
        with self._refusals(request.scope["path"], model):
            async with self._bodies.read(request) as data:
                return await run_in_threadpool(lambda: json_response(answer(validate(model, data))))

    def end_open_requests(self) -> None:
        for updates in self._open:
            updates.abort(ApiError(503, "The server is shutting down.", code="shutdown"))

    @contextmanager
    def _refusals(self, endpoint: str, model: type[AnyBody]) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            error = _as_api_error(cause, model.own_words)
            self.monitor.refuse(endpoint, error.status)
            raise error from None


def _as_api_error(error: Exception, own_words: Mapping[str, str]) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error), own_words.get(error.param or "", error.param), error.code)
    if isinstance(error, QueueFullError):
        return ApiError(429, "The queue is at its limit, --max-queue. Try again shortly.", code="queue_full")
    log.error("A request failed before it started", exc_info=error)
    return ApiError(500, f"The request failed with {type(error).__name__}. The server's log has the details.")
