"""What a request passes before its route: the checks of its Host, its Origin and its API key."""

import base64
import hmac
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from mlx_fill.configs.http import HttpSettings
from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.body import DiscardUnreadBody
from mlx_fill.server.api.http.callers import Callers, host_name

OnRefusal = Callable[[Scope, ApiError], None]


def add_guards(app: Starlette, settings: HttpSettings, on_refusal: OnRefusal) -> None:
    """A request meets the last of these first."""
    if settings.api_key:
        app.add_middleware(KeyGuard, key=settings.api_key.get_secret_value(), on_refusal=on_refusal)
    # A browser's preflight request carries no key, and only origins that are allowed get this far.
    app.add_middleware(
        CORSMiddleware,
        allow_origin_regex=".*",
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["*"],
    )
    app.add_middleware(CallerGuard, callers=Callers(settings), on_refusal=on_refusal)
    app.add_middleware(DiscardUnreadBody)


class CallerGuard:
    def __init__(self, app: ASGIApp, callers: Callers, on_refusal: OnRefusal) -> None:
        self._app = app
        self._callers = callers
        self._on_refusal = on_refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        if error is None:
            await self._app(scope, receive, send)
            return
        # A browser hides the reply from the page, so the log may be the only place where the user sees it.
        self._on_refusal(scope, error)
        await error.response(scope["path"])(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._callers.knows_host(host):
            advice = _advice("--allowed-hosts", host_name(host) or host)
            return ApiError(403, f"This Host is not allowed. {advice}", code="foreign_host")
        if origin is not None and not self._callers.knows_origin(origin, host):
            advice = _advice("--allowed-origins", origin)
            if origin == "null":
                advice += " Any web page can send that origin, so set --api-key as well."
            return ApiError(403, f"This Origin is not allowed. {advice}", code="foreign_origin")
        return None


def _advice(flag: str, value: str) -> str:
    # The value is the caller's, and the user may paste it into a shell.
    return f"Add {flag} {quote(value[:300], safe=':/[]')} to the server's command if you trust it."


class KeyGuard:
    def __init__(self, app: ASGIApp, key: str, on_refusal: OnRefusal) -> None:
        self._on_refusal = on_refusal
        self._app = app
        self._key_digest = sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health" or self._has_key(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as a bearer token or in x-api-key."
        error = ApiError(401, message, code="invalid_api_key")
        self._on_refusal(scope, error)
        response = error.response(scope["path"])
        # A browser asks for a Basic password, and then sends it with the page's own requests.
        scheme = "Basic" if scope["path"] in ("/", "/v1", "/v1/") else "Bearer"
        response.headers["www-authenticate"] = f'{scheme} realm="mlx-fill"'
        await response(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        offers = [headers.get("x-api-key", "").encode("latin-1")]
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            offers.append(credentials.strip().encode("latin-1"))
        elif scheme.lower() == "basic":
            with suppress(ValueError):
                offers.append(base64.b64decode(credentials).partition(b":")[2])
        # Digests are all of one length, so the time taken does not tell the key's.
        return any(hmac.compare_digest(sha256(offer).digest(), self._key_digest) for offer in offers)
