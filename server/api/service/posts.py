"""Adds the POST routes, which read their own bodies: within limits, and off the event loop."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema

from mlx_fill.server.api import tokens
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.service.service import Model, Service
from mlx_fill.server.api.shared.dialect import Exchange
from mlx_fill.server.api.shared.fields import Body

SCHEMAS = "#/components/schemas/{model}"


class Posts:
    def __init__(self, app: FastAPI, service: Service) -> None:
        self._app = app
        self._service = service
        self._bodies: dict[str, type[Body]] = {}
        app.openapi = self._describe  # type: ignore[method-assign]

    def dialect(self, path: str, model: type[Model], exchange: Callable[[Model, str], Exchange]) -> None:
        backend = self._service.backend

        def prepare(body: Model) -> Exchange:
            return exchange(body, backend.name)

        self._add(path, model, lambda request: self._service.generate(request, model, prepare))
        self.plain(f"{path}/render", model, lambda body: tokens.render(backend, prepare(body).conversation))

    def plain(self, path: str, model: type[Model], answer: Callable[[Model], Json]) -> None:
        self._add(path, model, lambda request: self._service.compute(request, model, answer))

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
