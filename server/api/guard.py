"""Who may talk to the server: the Host, the Origin and the API key."""

import base64
import hmac
import socket
from contextlib import suppress
from hashlib import sha256
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from mlx_fill.configs.http import HttpSettings
from mlx_fill.server.api.errors import ApiError


def _address(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        return ip_address(host)
    return None


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _host_name(authority: str) -> str:
    """`name`, `name:port` or `[address]:port`, without the port."""
    if authority.startswith("["):
        return authority[1:].partition("]")[0].lower()
    return authority.partition(":")[0].lower()


def allowed_origins(settings: HttpSettings) -> list[str]:
    return [origin.lower().rstrip("/") for origin in settings.allowed_origins]


class Guard:
    def __init__(self, app: ASGIApp, settings: HttpSettings) -> None:
        self._app = app
        self._public = not is_loopback(settings.host)
        self._hosts = {settings.host.lower(), *map(_host_name, settings.allowed_hosts)}
        if self._public:
            self._hosts.add(socket.gethostname().lower())
        self._origins = allowed_origins(settings)
        key = settings.api_key
        self._key_digest = sha256(key.get_secret_value().encode()).digest() if key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope) if scope["type"] == "http" else None
        if error is None:
            await self._app(scope, receive, send)
            return
        response = error.response(scope["path"])
        if error.status == 401:
            # A browser asks for a Basic password, and then sends it with the page's own requests.
            scheme = "Basic" if scope["path"] == "/" else "Bearer"
            response.headers["www-authenticate"] = f'{scheme} realm="mlx-fill"'
        await response(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._knows_host(_host_name(host)):
            return ApiError(
                403, "This Host is not allowed. Add it with --allowed-hosts.", code="foreign_host"
            )
        if origin is not None and not self._knows_origin(origin.lower(), host.lower()):
            message = "This Origin is not allowed. Add it with --allowed-origins."
            return ApiError(403, message, code="foreign_origin")
        if scope["path"] != "/health" and not self._has_key(headers):
            message = "The API key is missing or wrong. Send it as a bearer token or in x-api-key."
            return ApiError(401, message, code="invalid_api_key")
        return None

    def _knows_host(self, name: str) -> bool:
        # DNS rebinding needs a name, so a server that listens beyond loopback answers any address.
        by_address = self._public and _address(name) is not None
        return by_address or is_loopback(name) or name in self._hosts or "*" in self._hosts

    def _knows_origin(self, origin: str, host: str) -> bool:
        return origin in (f"http://{host}", f"https://{host}", *self._origins) or "*" in self._origins

    def _has_key(self, headers: Headers) -> bool:
        if self._key_digest is None:
            return True
        offers = [headers.get("x-api-key", "").encode("latin-1")]
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            offers.append(credentials.strip().encode("latin-1"))
        elif scheme.lower() == "basic":
            with suppress(ValueError):
                offers.append(base64.b64decode(credentials).partition(b":")[2])
        # Digests are all of one length, so the time taken does not tell the key's.
        return any(hmac.compare_digest(sha256(offer).digest(), self._key_digest) for offer in offers)
