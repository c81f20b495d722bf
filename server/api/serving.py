"""The listening socket, and uvicorn on it from start to shutdown."""

import asyncio
import errno
import logging
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.http import HttpSettings
from mlx_fill.server.api.app import create_app
from mlx_fill.server.api.http.callers import is_loopback
from mlx_fill.server.api.http.connection import Connection
from mlx_fill.server.api.service.delivery import FAREWELL_SECONDS
from mlx_fill.server.api.service.served_models import Models
from mlx_fill.server.api.service.service import Service

log = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so that they never reuse one that is closing.
KEEP_ALIVE_SECONDS = 120
_UNHEALTHY_SECONDS = 2  # For which /health answers 503 before the server exits, so that a monitor sees why.


def bind(settings: HttpSettings) -> socket.socket:
    """Takes the port before the model loads, so that a mistake shows at once."""
    host, port = settings.host, settings.port
    if not (is_loopback(host) or settings.api_key or settings.allow_no_key):
        raise UserError(f"Other machines can reach {host!r}: set --api-key, or waive it with --allow-no-key.")
    try:
        sock = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} on {host} is in use: pick another with --port.") from None
        raise UserError(f"Cannot listen on {host!r}, port {port}: {error}") from None
    # asyncio switches Nagle's algorithm off only on sockets that name their protocol.
    return socket.socket(sock.family, sock.type, socket.IPPROTO_TCP, sock.detach())


def base_url(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def serve(
    models: Models, settings: HttpSettings, sock: socket.socket, on_ready: Callable[[str], None]
) -> None:
    """Returns after a signal, or once the models are no longer healthy. The base URL ends in /v1."""
    HttpServer(models, settings, lambda: on_ready(base_url(sock))).run([sock])


class HttpServer(uvicorn.Server):
    """Off the main thread, where no signal arrives, set `should_exit` to stop it."""

    def __init__(self, models: Models, settings: HttpSettings, on_ready: Callable[[], None]) -> None:
        app = create_app(models, settings)
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            http=Connection,  # Of h11, which bounds the size of headers.
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(settings.drain_seconds) + FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._service: Service = app.state.service
        self._on_ready = on_ready
        self._hurried = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        if not self._service.models.healthy():
            await asyncio.sleep(_UNHEALTHY_SECONDS)
            return True
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again at the end, before the engine could close.
        self._hurried, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := self._service.open_requests:
            seconds = self._service.settings.drain_seconds
            log.info(
                "Finishing open requests (%d) for up to %g s. Press Ctrl-C again to quit now.", count, seconds
            )
        drain = asyncio.create_task(self._drain())
        await super().shutdown(sockets)
        drain.cancel()
        if request_log := self._service.request_log:
            await asyncio.to_thread(request_log.flush)

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._service.settings.drain_seconds
        while True:
            await asyncio.sleep(0.05)
            if self._hurried or loop.time() >= deadline or not self._service.models.healthy():
                self._service.end_open_requests()
