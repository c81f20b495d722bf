"""Every route of the server."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse

from mlx_fill.configs.http import HttpSettings
from mlx_fill.server.api.chat import writer as chat
from mlx_fill.server.api.chat.request import ChatRequest
from mlx_fill.server.api.completions import writer as completions
from mlx_fill.server.api.completions.request import CompletionRequest
from mlx_fill.server.api.embeddings.endpoint import EmbeddingsRequest, embed
from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.guard import add_guards
from mlx_fill.server.api.http.wire import Json, json_response
from mlx_fill.server.api.messages import writer as messages
from mlx_fill.server.api.messages.request import MessagesRequest
from mlx_fill.server.api.rerank.endpoint import RerankRequest, rerank
from mlx_fill.server.api.responses.exchanges import Responses
from mlx_fill.server.api.responses.request import CompactRequest, ResponsesRequest
from mlx_fill.server.api.responses.store import Store
from mlx_fill.server.api.service.backend import Backend
from mlx_fill.server.api.service.posts import Posts
from mlx_fill.server.api.service.served_models import Models
from mlx_fill.server.api.service.service import Service
from mlx_fill.server.api.shared.dialect import Exchange, RequestContext
from mlx_fill.server.api.tokens import endpoints as tokens
from mlx_fill.server.values.listing import Listing

PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def create_app(models: Models, settings: HttpSettings) -> FastAPI:
    app = FastAPI(
        title="mlx-fill",
        docs_url=None,  # Both of FastAPI's pages load scripts from another host.
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={ApiError: _refuse, HTTPException: _refuse},
    )
    app.state.service = service = Service(models, settings)
    posts = Posts(app, service)
    _add_model_routes(posts)
    _add_responses_routes(app, posts)
    _add_status_routes(app, service)
    add_guards(app, settings, service.monitor.refuse)
    return app


def _add_model_routes(posts: Posts) -> None:
    posts.dialect("/v1/chat/completions", ChatRequest, chat.exchange)
    posts.dialect("/v1/messages", MessagesRequest, messages.exchange)
    posts.dialect("/v1/completions", CompletionRequest, completions.exchange)
    posts.plain(
        "/v1/messages/count_tokens",
        MessagesRequest,
        lambda backend, body: tokens.count(backend, body.conversation()),
    )
    posts.plain("/tokenize", tokens.TokenizeRequest, tokens.tokenize)
    posts.plain("/detokenize", tokens.DetokenizeRequest, tokens.detokenize)
    posts.retrieval("/v1/embeddings", EmbeddingsRequest, "embedding", embed)
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        posts.retrieval(path, RerankRequest, "rerank", rerank)


def _add_responses_routes(app: FastAPI, posts: Posts) -> None:
    store = Store()  # One for all models, so that a conversation can change its model.

    def exchange(body: ResponsesRequest, context: RequestContext) -> Exchange:
        return Responses(context.backend, store).exchange(body, context)

    def count_input(backend: Backend, body: ResponsesRequest) -> Json:
        return Responses(backend, store).count_input(body)

    posts.dialect("/v1/responses", ResponsesRequest, exchange)
    posts.dialect("/v1/responses/compact", CompactRequest, exchange)
    posts.plain("/v1/responses/input_tokens", ResponsesRequest, count_input)

    @app.get("/v1/responses/{response_id}")
    def fetch_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError(400, "stream: a stored response can only be fetched whole.", "stream")
        return json_response(store.fetch(response_id))

    @app.delete("/v1/responses/{response_id}")
    def delete_response(response_id: str) -> Response:
        return json_response(store.delete(response_id))


def _add_status_routes(app: FastAPI, service: Service) -> None:
    models, started = service.models, int(time.time())
    page_html = files("mlx_fill.server.api.monitor").joinpath("page.html").read_bytes()

    @app.get("/v1/models")
    async def list_models() -> Response:
        cards = [_model_object(listing, started) for listing in models.listed()]
        return json_response({"object": "list", "data": cards, "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        return json_response(_model_object(await service.describe(name), started))

    @app.get("/health")
    async def health() -> Response:
        if not models.healthy():
            raise ApiError(503, "The engine has stopped.")
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.monitor.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/status")
    async def status() -> Response:
        return json_response(service.monitor.status())

    @app.get("/")
    async def page() -> Response:
        return Response(page_html, media_type="text/html", headers={"content-security-policy": PAGE_POLICY})

    @app.get("/v1", include_in_schema=False)
    @app.get("/v1/", include_in_schema=False)
    async def base_url() -> Response:
        return RedirectResponse("/")


def _model_object(listing: Listing, started: int) -> Json:
    """One object with OpenAI's fields, Anthropic's and ours."""
    return {
        "id": listing.name,
        "object": "model",
        "created": started,
        "owned_by": "mlx-fill",
        "max_model_len": listing.context_tokens,
        "type": "model",
        "display_name": listing.name,
        "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": listing.context_tokens,
        "kind": listing.kind,
        "state": listing.state,
        "aliases": listing.aliases,
        "pinned": listing.pinned,
    }


async def _refuse(request: Request, error: ApiError | HTTPException) -> Response:
    path = request.scope["path"]
    headers: Mapping[str, str] = {}
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path:.200}. The routes are listed at /openapi.json."
        headers = error.headers or {}
        error = ApiError(error.status_code, message)
    request.app.state.service.monitor.refuse(request.scope, error)
    response = error.response(path)
    response.headers.update(headers)
    return response
