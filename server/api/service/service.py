"""The path that every POST takes: read, validate and start off the event loop, then reply."""

import asyncio
import logging
import threading
import time
import traceback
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
from mlx_fill.server.api.monitor.monitor import Monitor
from mlx_fill.server.api.monitor.record import Record
from mlx_fill.server.api.monitor.request_log import RequestLog
from mlx_fill.server.api.service.backend import Backend
from mlx_fill.server.api.service.delivery import Delivery
from mlx_fill.server.api.service.served_models import Models
from mlx_fill.server.api.service.update_queue import UpdateQueue
from mlx_fill.server.api.shared.dialect import Exchange
from mlx_fill.server.api.shared.fields import Body
from mlx_fill.server.values.conversation import Conversation, RequestError
from mlx_fill.server.values.faults import trace_without_text
from mlx_fill.server.values.generation import Progress, QueueFullError, Started, Tally, Update
from mlx_fill.server.values.listing import Listing, ModelLoadError, UnknownModelError

log = logging.getLogger(__name__)

AnyBody = TypeVar("AnyBody", bound=Body)

_RETRIEVAL_THREADS = 64  # Each waits for an encoder, which batches what they bring.


class Service:
    def __init__(self, models: Models, settings: HttpSettings) -> None:
        self.models = models
        self.settings = settings
        self.monitor = Monitor(models)
        self.request_log = RequestLog(settings.log_requests) if settings.log_requests else None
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
        record, updates = self.monitor.begin(request.scope["path"]), UpdateQueue()

        def start(backend: Backend, conversation: Conversation) -> Started:
            if not backend.healthy():
                raise ApiError(503, "The engine has stopped.")
            deliver: Callable[[Update], None] = updates.deliver
            if self.request_log:
                about = {"id": record.id, "endpoint": record.endpoint, "model": record.model}
                deliver = self.request_log.listening(conversation, about, deliver)
            started = backend.start(conversation, deliver)
            record.choices_per_prompt, record.progress = conversation.choices, started.progress
            updates.attach(started.cancel)
            return started

        def begin(data: bytes) -> tuple[Backend, Exchange]:
            backend, body = self._addressed(model, data)
            record.model = backend.name
            exchange = prepare(backend, body)
            record.id = exchange.writer.id
            exchange.on_start(start(backend, exchange.conversation))
            return backend, exchange

        async def go_on(sequel: Callable[[], Conversation]) -> None:
            with _as_api_errors(model):
                await run_in_threadpool(lambda: start(backend, sequel()))

        def release() -> None:
            updates.cancel()
            self._open.discard(updates)
            self.monitor.end(record)

        self._open.add(updates)
        try:
            with _as_api_errors(model):
                async with self._bodies.read(request) as data:
                    backend, exchange = await run_in_threadpool(begin, data)
        except ApiError as error:
            record.fail(error, "refused")
            release()
            return error.response(record.endpoint)
        except BaseException:
            release()
            raise
        start_sequel = partial(go_on, exchange.sequel) if exchange.sequel else None
        return Delivery(exchange, updates, record, self.settings, release, start_sequel)

    async def compute(
        self, request: Request, model: type[AnyBody], answer: Callable[[Backend, AnyBody], Json]
    ) -> Response:
        """For the endpoints that generate nothing."""
        with _as_api_errors(model):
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
        record = self.monitor.begin(request.scope["path"])
        record.id = new_id("req_")
        try:
            with _as_api_errors(model):
                async with self._bodies.read(request) as data:
                    body = await run_in_threadpool(validate, model, data)
                return await self._unless_ended(request, self._encode(record, body, kind, answer))
        except ApiError as error:
            record.fail(error, "refused")
            return error.response(record.endpoint)
        finally:
            self.monitor.end(record)

    async def describe(self, name: str) -> Listing:
        with _as_api_errors(Body):
            return await run_in_threadpool(self.models.describe, name)

    def end_open_requests(self) -> None:
        error = ApiError(503, "The server is shutting down.", code="shutdown")
        for updates in self._open:
            updates.abort(error)
        for ended in self._retrievals:
            if not ended.done():
                ended.set_result(error)

    async def _encode(
        self,
        record: Record,
        body: AnyBody,
        kind: str,
        answer: Callable[[Any, AnyBody, threading.Event], Json],
    ) -> Response:
        lease, cancelled, progress = (
            self.models.retriever(_model_name(body), kind),
            threading.Event(),
            Progress(),
        )
        record.model, record.progress = lease.name, [progress]

        def respond(retriever: Any) -> Response:
            progress.stage, progress.admitted = "reading", time.monotonic()
            reply = answer(retriever, body, cancelled)
            progress.prompt_tokens = progress.read_tokens = reply["usage"]["prompt_tokens"]
            return json_response(reply)

        try:
            retriever = await asyncio.wrap_future(lease.ready)
            response = await asyncio.get_running_loop().run_in_executor(
                self._retrieval_threads, respond, retriever
            )
        finally:
            cancelled.set()
            lease.release()
        record.outcome, record.tallies = "ok", {0: [Tally(progress.prompt_tokens)]}
        return response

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
def _as_api_errors(model: type[Body]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Its frames hold the request, and a task that holds the error, so only a collection would free them.
        traceback.clear_frames(error.__traceback__)
        # By its cause, the monitor knows a message that repeats another program's words.
        raise _as_api_error(error, model.own_words) from error.__cause__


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
    log.error("A request failed before it started: %s", trace_without_text(error))
    return ApiError(500, f"The request failed with {type(error).__name__}. The server's log has the details.")
