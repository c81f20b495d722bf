"""An HTTP server on a thread of this process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mlx_fill.configs.http import HttpSettings
from mlx_fill.server.api.service.backend import Backend
from mlx_fill.server.api.serving import HttpServer, base_url, bind


@contextmanager
def serving(backend: Backend, settings: HttpSettings) -> Iterator[tuple[str, HttpServer]]:
    """Gives the base URL. The socket listens already, so a request can be sent at once."""
    with bind(settings) as sock:
        url, server = base_url(sock), HttpServer(backend, settings, lambda: None)
        thread = threading.Thread(target=server.run, args=([sock],), daemon=True)
        thread.start()
        try:
            yield url, server
        finally:
            server.should_exit = True
            thread.join()
