"""Adds the POST routes, which read their own bodies: within limits, and off the event loop."""

from collections.abc import Awaitable, Callable
from functools import partial
from threading import Event
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema

from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.service.backend import Backend
from mlx_fill.server.api.service.service import AnyBody, Service
from mlx_fill.server.api.shared.dialect import Exchange, RequestContext
from mlx_fill.server.api.shared.fields import Body
from mlx_fill.server.api.tokens import endpoints as tokens

SCHEMAS = "#/components/schemas/{model}"


class Posts:
    def __init__(self, app: FastAPI, service: Service) -> None:
        self._app = app
        self._service = service
        self._bodies: dict[str, type[Body]] = {}
        app.openapi = self._describe  # type: ignore[method-assign]

    def dialect(
        self, path: str, model: type[AnyBody], exchange: Callable[[AnyBody, RequestContext], Exchange]
    ) -> None:
        """Adds the route that generates, and the one under it that only renders the prompt."""
        service = self._service

        def prepare(request: Request, backend: Backend, body: AnyBody) -> Exchange:
            return exchange(body, RequestContext(backend, request.headers))

        def render(request: Request, backend: Backend, body: AnyBody) -> Json:
            return tokens.render(backend, prepare(request, backend, body).conversation)

        self._add(path, model, lambda request: service.generate(request, model, partial(prepare, request)))
        self._add(
            f"{path}/render", model, lambda request: service.compute(request, model, partial(render, request))
        )

    def plain(self, path: str, model: type[AnyBody], answer: Callable[[Backend, AnyBody], Json]) -> None:
        self._add(path, model, lambda request: self._service.compute(request, model, answer))

    def retrieval(
        self, path: str, model: type[AnyBody], kind: str, answer: Callable[[Any, AnyBody, Event], Json]
    ) -> None:
        self._add(path, model, lambda request: self._service.retrieve(request, model, kind, answer))

    def _add(self, path: str, model: type[Body], handle: Callable[[Request], Awaitable[Response]]) -> None:
        async def post(request: Request) -> Response:
            return await handle(request)

        schema = {"$ref": SCHEMAS.format(model=model.__name__)}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        self._bodies[model.__name__] = model
        self._app.post(path, name=path[1:].replace("/", " "), openapi_extra={"requestBody": body})(post)

    def _describe(self) -> Json:
        description = FastAPI.openapi(self._app)
        schemas = description.setdefault("components", {}).setdefault("schemas", {})
        if not schemas.keys() >= self._bodies.keys():
            _, bodies = models_json_schema(
                [(model, "validation") for model in self._bodies.values()], ref_template=SCHEMAS
            )
            schemas |= bodies["$defs"]
        return description
