import threading

import pytest

from tests.server.api.support import client_for, obey
from tests.support.serving import http_server, scripted_backend


@pytest.fixture(scope="session")
def obedient():
    with scripted_backend(obey) as backend:
        yield backend


@pytest.fixture(scope="session")
def http(obedient):
    with http_server(obedient) as served, client_for(served) as client:
        yield client


@pytest.fixture
def stalled(serve):
    """`stalled(**settings)` serves a model whose passes hang until the event that comes with it is set."""
    go = threading.Event()

    def script(prompt):
        go.wait(60)
        return obey(prompt)

    yield lambda **settings: (serve(script, **settings), go)
    go.set()
