"""An HTTP server on a thread of this process."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from mlx_fill.configs.http import HttpSettings
from mlx_fill.server.api.service.backend import Backend
from mlx_fill.server.api.service.served_models import Models, OneBackend
from mlx_fill.server.api.serving import HttpServer, base_url, bind


def serving(backend: Backend, settings: HttpSettings) -> AbstractContextManager[tuple[str, HttpServer]]:
    return serving_models(OneBackend(backend), settings)


@contextmanager
def serving_models(models: Models, settings: HttpSettings) -> Iterator[tuple[str, HttpServer]]:
    """Gives the base URL. The socket listens already, so a request can be sent at once."""
    with bind(settings) as sock:
        url, server = base_url(sock), HttpServer(models, settings, lambda: None)
        thread = threading.Thread(target=server.run, args=([sock],), daemon=True)
        thread.start()
        try:
            yield url, server
        finally:
            server.should_exit = True
            thread.join()
