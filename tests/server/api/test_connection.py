import socket
import time
from urllib.parse import urlsplit

import pytest

from tests.server.api.support import CHAT, asking, client_for, whole
from tests.support.serving import http_server

REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(autouse=True)
def short_deadline(monkeypatch):
    monkeypatch.setattr("mlx_fill.server.api.http.connection.HEADER_SECONDS", 0.2)


@pytest.mark.parametrize("sent", [[], [REQUEST[:20]], [REQUEST, REQUEST[:20]]])
def test_connection_that_never_finishes_its_headers_is_closed(obedient, sent):
    with (
        http_server(obedient) as served,
        socket.create_connection(("127.0.0.1", urlsplit(served.url).port), 10) as link,
    ):
        received = b""
        for piece in sent:
            link.sendall(piece)
            while piece == REQUEST and not received.endswith(b"}"):
                received += link.recv(1000)
        assert link.recv(1000) == b""


def test_slow_reply_and_the_pause_after_it_outlast_that_deadline(serve):
    with client_for(serve(lambda _: time.sleep(0.4) or "Hello.")) as http:
        whole(http, CHAT, asking(CHAT))
        link = http.get("/health").extensions["network_stream"]
        time.sleep(0.4)
        assert http.get("/health").extensions["network_stream"] is link


def test_base_url_leads_a_browser_to_the_page(http):
    for path in ("/v1", "/v1/"):
        assert "<title>mlx-fill" in http.get(path, follow_redirects=True).text
