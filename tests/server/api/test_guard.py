import pytest
from starlette.testclient import TestClient

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.http import HttpSettings
from mlx_fill.server.api.app import create_app
from mlx_fill.server.api.serving import bind
from tests.server.api.support import CHAT, MESSAGES, asking, client_for
from tests.support.serving import http_server

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def locked(obedient):
    settings = {"api_key": "sésame", "allowed_hosts": "studio.example", "allowed_origins": f"{ORIGIN}/"}
    with http_server(obedient, **settings) as served, client_for(served) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "other.example"}, 403),
        ({"host": "localhost.other.example"}, 403),
        ({"host": "192.0.2.1"}, 403),
        ({"origin": ORIGIN}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:2"}, 403),
    ],
)
def test_only_local_hosts_and_the_servers_own_origin_are_answered(http, headers, status):
    assert http.post(CHAT, json=asking(CHAT), headers=headers).status_code == status


def test_key_guards_every_route_but_health(locked, http):
    paths = http.get("/openapi.json").json()["paths"]
    answers = {
        path: locked.request(method, path).status_code
        for path, methods in (paths | {"/openapi.json": ["get"]}).items()
        for method in methods
    }
    assert answers.pop("/health") == 200
    assert set(answers.values()) == {401}
    assert locked.post(MESSAGES).json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(("key", "status"), [("sésame", 200), ("sésam", 401), ("sésame2", 401)])
def test_key_comes_as_a_bearer_token_a_header_or_a_password(locked, key, status):
    for options in (
        {"headers": {"authorization": f"Bearer {key}".encode()}},
        {"headers": {"x-api-key": key.encode()}},
        {"auth": ("anyone", key)},
    ):
        assert locked.get("/v1/models", **options).status_code == status


def test_allowed_host_and_origin_are_answered(locked):
    assert locked.get("/health", headers={"host": "Studio.example:80"}).status_code == 200
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    preflight = locked.options(CHAT, headers={"origin": ORIGIN} | asks)
    for response in (preflight, locked.get("/health", headers={"origin": ORIGIN})):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert locked.get("/health", headers={"origin": "https://other.example"}).status_code == 403


def test_server_beyond_loopback_answers_addresses_but_not_foreign_names(obedient):
    app = TestClient(create_app(obedient, HttpSettings(host="0.0.0.0", allow_no_key=True)))  # No socket.
    assert app.get("/health", headers={"host": "192.0.2.1:8080"}).status_code == 200
    assert app.get("/health", headers={"host": "other.example"}).status_code == 403


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_listening_beyond_loopback_needs_a_key_or_a_waiver(host):
    with pytest.raises(UserError, match=r"--api-key.*--allow-no-key"):
        bind(HttpSettings(host=host, port=0))


def test_busy_port_gets_one_clear_line():
    with bind(HttpSettings(port=0)) as taken, pytest.raises(UserError, match="is in use"):
        bind(HttpSettings(port=taken.getsockname()[1]))
