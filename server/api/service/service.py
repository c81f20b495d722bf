"""The path that every POST takes: read, validate and start off the event loop, then reply."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from mlx_fill.configs.http import HttpSettings
from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.body import BodyReader, validate
from mlx_fill.server.api.http.wire import Json, json_response, new_id
from mlx_fill.server.api.monitor.monitor import Monitor, Record
from mlx_fill.server.api.service.backend import Backend
from mlx_fill.server.api.service.delivery import Delivery
from mlx_fill.server.api.service.models import Models
from mlx_fill.server.api.service.update_queue import UpdateQueue
from mlx_fill.server.api.shared.dialect import Exchange
from mlx_fill.server.api.shared.fields import Body
from mlx_fill.server.values.conversation import Conversation, RequestError
from mlx_fill.server.values.generation import QueueFullError, Started
from mlx_fill.server.values.listing import Listing, ModelLoadError, UnknownModelError

log = logging.getLogger(__name__)

AnyBody = TypeVar("AnyBody", bound=Body)

_RETRIEVAL_THREADS = 64  # Each waits for an encoder, which batches what they bring.


class Service:
    def __init__(self, models: Models, settings: HttpSettings) -> None:
        self.models = models
        self.settings = settings
        self.monitor = Monitor(models)
        self._bodies = BodyReader()
        self._open: set[UpdateQueue] = set()
        self._retrievals: set[asyncio.Future[ApiError]] = set()  # For each that is open: why it must end.
        # Apart from the pool that starts replies, which a burst of embeddings would otherwise fill.
        self._retrieval_threads = ThreadPoolExecutor(_RETRIEVAL_THREADS, "retrieval")

    @property
    def open_requests(self) -> int:
        return len(self._open) + len(self._retrievals)

    async def generate(
        self, request: Request, model: type[AnyBody], prepare: Callable[[Backend, AnyBody], Exchange]
    ) -> Response:
        record, updates = Record(request.scope["path"]), UpdateQueue()

        def start(backend: Backend, conversation: Conversation) -> Started:
            if not backend.healthy():
                raise ApiError(503, "The engine has stopped.")
            started = backend.start(conversation, updates.deliver)
            updates.attach(started.cancel)
            return started

        def begin(data: bytes) -> tuple[Backend, Exchange]:
            backend, body = self._addressed(model, data)
            exchange = prepare(backend, body)
            exchange.on_start(start(backend, exchange.conversation))
            return backend, exchange

        async def go_on(sequel: Callable[[], Conversation]) -> None:
            try:
                await run_in_threadpool(lambda: start(backend, sequel()))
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
                    backend, exchange = await run_in_threadpool(begin, data)
        except BaseException:
            self._open.discard(updates)
            raise
        record.id, record.choices_per_prompt = exchange.writer.id, exchange.conversation.choices
        record.model = backend.name
        self.monitor.begin(record)
        start_sequel = partial(go_on, exchange.sequel) if exchange.sequel else None
        return Delivery(exchange, updates, record, self.settings, release, start_sequel)

    async def compute(
        self, request: Request, model: type[AnyBody], answer: Callable[[Backend, AnyBody], Json]
    ) -> Response:
        """For the endpoints that generate nothing."""
        with self._refusals(request.scope["path"], model):
            async with self._bodies.read(request) as data:
                return await run_in_threadpool(lambda: json_response(answer(*self._addressed(model, data))))

    async def retrieve(
        self,
        request: Request,
        model: type[AnyBody],
        kind: str,
        answer: Callable[[Any, AnyBody, threading.Event], Json],
    ) -> Response:
        """For embeddings and rerank. `answer` gets the loaded model, and an event that cancels it."""
        record, cancelled = Record(request.scope["path"], new_id("req_")), threading.Event()
        loop = asyncio.get_running_loop()

        async def work(body: AnyBody) -> Response:
            lease = self.models.retriever(_model_name(body), kind)
            try:
                retriever = await asyncio.wrap_future(lease.ready)
                record.model = retriever.name
                return await loop.run_in_executor(
                    self._retrieval_threads, lambda: json_response(answer(retriever, body, cancelled))
                )
            finally:
                cancelled.set()
                lease.release()

        with self._refusals(record.endpoint, model):
            async with self._bodies.read(request) as data:
                body = await run_in_threadpool(validate, model, data)
            response = await self._unless_ended(request, work(body))
        record.outcome = "ok"
        self.monitor.begin(record)
        self.monitor.end(record)
        return response

    async def describe(self, name: str) -> Listing:
        with self._refusals("/v1/models", Body):
            return await run_in_threadpool(self.models.describe, name)

    def end_open_requests(self) -> None:
        error = ApiError(503, "The server is shutting down.", code="shutdown")
        for updates in self._open:
            updates.abort(error)
        for ended in self._retrievals:
            if not ended.done():
                ended.set_result(error)

    async def _unless_ended(self, request: Request, work: Coroutine[None, None, Response]) -> Response:
        """The work is cancelled if the client leaves, or the server shuts down."""
        ended: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()
        # The body has been read, so only a disconnect is left to come.
        working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
        self._retrievals.add(ended)
        try:
            endings: list[asyncio.Future[Any]] = [working, leaving, ended]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                return working.result()
            if ended.done():
                raise ended.result()
            raise ApiError(400, "The client disconnected.", code="disconnected")
        finally:
            self._retrievals.discard(ended)
            working.cancel()
            leaving.cancel()

    def _addressed(self, model: type[AnyBody], data: bytes) -> tuple[Backend, AnyBody]:
        body = validate(model, data)
        return self.models.chat(_model_name(body) or ""), body

    @contextmanager
    def _refusals(self, endpoint: str, model: type[Body]) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            error = _as_api_error(cause, model.own_words)
            self.monitor.refuse(endpoint, error.status)
            raise error from None


def _model_name(body: Body) -> str | None:
    return getattr(body, "model", None)


def _as_api_error(error: Exception, own_words: Mapping[str, str]) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error), own_words.get(error.param or "", error.param), error.code)
    if isinstance(error, UnknownModelError):
        return ApiError(404, str(error), "model", "model_not_found")
    if isinstance(error, ModelLoadError):
        return ApiError(500, str(error), "model", "model_load_failed")
    if isinstance(error, QueueFullError):
        return ApiError(429, "The queue is at its limit, --max-queue. Try again shortly.", code="queue_full")
    log.error("A request failed before it started", exc_info=error)
    return ApiError(500, f"The request failed with {type(error).__name__}. The server's log has the details.")
