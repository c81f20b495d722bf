import json
import re
import socket
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from starlette.testclient import TestClient

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.http import HttpSettings
from mlx_fill.server.api.app import create_app
from mlx_fill.server.api.http.limits import LIMITS
from mlx_fill.server.api.service.served_models import OneBackend
from mlx_fill.server.api.serving import bind
from tests.server.api.support import CHAT, MESSAGES, asking, client_for
from tests.support.serving import http_server

ORIGIN = "https://app.example"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}


@pytest.fixture(scope="module")
def locked(obedient):
    settings = {"api_key": "sésame", "allowed_origins": f"{ORIGIN}/"}
    with http_server(obedient, **settings) as served, client_for(served) as client:
        yield client


def health(backend, headers, **settings):
    """With no socket."""
    return TestClient(create_app(OneBackend(backend), HttpSettings(**settings)), "http://localhost").get(
        "/health", headers=headers
    )


@pytest.mark.parametrize(
    "host",
    ["localhost:1", "LocalHost.", "[::1]:1", "127.0.0.2", "host.docker.internal:8080", "a_b.localhost"],
)
def test_local_host_is_answered(http, host):
    assert http.post(CHAT, json=asking(CHAT), headers={"host": host}).status_code == 200


@pytest.mark.parametrize(
    "host",
    [
        "other.example",
        "192.0.2.1",
        "0.0.0.0:8080",
        "localhost.other.example",
        "a.internal.other.example",
        "notlocalhost",
        "notinternal",
        "other.example/.internal",
        "localhost:1@other.example",
        "[::1].other.example",
    ],
)
def test_foreign_host_is_refused_unless_there_is_a_key(http, locked, host):
    assert http.get("/v1/models", headers={"host": host}).json()["error"]["code"] == "foreign_host"
    assert locked.get("/v1/models", headers={"host": host}).status_code == 401
    assert locked.get("/v1/models", headers={"host": host}, auth=("", "sésame")).status_code == 200


@pytest.mark.parametrize(
    "origin",
    [
        "http://localhost:3000",
        "https://127.0.0.1",
        "http://[::1]:5173",
        "http://tauri.localhost",
        "app://obsidian.md",
        "tauri://localhost",
        "vscode-file://vscode-app",
        "vscode-webview://0a1b2c",
    ],
)
def test_local_origin_is_answered_with_cors(http, origin):
    preflight = http.options(CHAT, headers={"origin": origin} | PREFLIGHT)
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    for response in (preflight, http.post(CHAT, json=asking(CHAT), headers={"origin": origin})):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    "origin",
    [
        "https://other.example",
        "null",
        "app",
        "file://",
        "apps://a",
        "chrome-extension://abc",
        "http://a.internal",
        "http://localhost.other.example",
        "http://127.0.0.1.other.example",
        "http://localhost:1@other.example",
        "https://other.example/.localhost",
    ],
)
def test_foreign_origin_is_refused_with_or_without_a_key(http, locked, origin):
    for client in (http, locked):
        for response in (
            client.options(CHAT, headers={"origin": origin} | PREFLIGHT),
            client.post(CHAT, json=asking(CHAT), headers={"origin": origin}, auth=("", "sésame")),
        ):
            assert (response.status_code, response.json()["error"]["code"]) == (403, "foreign_origin")
            assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("pattern", "taken", "refused"),
    [
        ("https://*.app.example", "https://a.b.app.example", "https://a.app.example.other.example"),
        ("https://*.app.example", "https://A.app.example", "https://notapp.example"),
        ("https://app.example:*", "https://app.example:8443", "https://appxexample:1"),
        ("http://192.0.2.*", "http://192.0.2.7:3000", "http://192.0.2.7.other.example"),
        ("chrome-extension://*", "chrome-extension://abc", "null"),
    ],
)
def test_allowed_origins_take_wildcards(obedient, pattern, taken, refused):
    answer = health(obedient, {"origin": taken}, allowed_origins=pattern)
    assert answer.headers["access-control-allow-origin"] == taken
    assert health(obedient, {"origin": refused}, allowed_origins=pattern).status_code == 403


@pytest.mark.parametrize("listed", ["*", "*.example", "*.example:80", "Studio.example:80"])
def test_allowed_hosts_take_wildcards_and_ignore_ports(obedient, listed):
    assert health(obedient, {"host": "studio.Example:1"}, allowed_hosts=listed).status_code == 200


@pytest.mark.parametrize(
    ("header", "value"),
    [("host", "Studio.example:80"), ("host", "[2001:db8::1]:80"), ("origin", f"{ORIGIN}:8443")],
)
def test_refusal_names_the_value_that_lets_the_caller_in(obedient, header, value):
    message = health(obedient, {header: value}).json()["error"]["message"]
    setting, named = re.search(r"--(allowed-\w+) (\S+)", message).groups()
    assert health(obedient, {header: value}, **{setting.replace("-", "_"): named}).status_code == 200


def test_refusal_is_logged_once_and_is_safe_to_paste(http, caplog):
    for _ in range(2):
        http.get("/health", headers={"origin": "https://$(a);b,*"})
    (line,) = caplog.messages
    assert "--allowed-origins https://%24%28a%29%3Bb%2C%2A " in line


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


def test_page_needs_no_key_for_its_preflight_and_can_read_that_it_lacks_one(locked):
    preflight = locked.options(CHAT, headers={"origin": ORIGIN} | PREFLIGHT)
    for response, status in ((preflight, 200), (locked.post(CHAT, headers={"origin": ORIGIN}), 401)):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, ORIGIN)


def test_server_beyond_loopback_answers_addresses_and_its_own_page_but_not_foreign_names(obedient):
    own_page = {"host": "192.0.2.1:8080", "origin": "http://192.0.2.1:8080"}
    assert health(obedient, own_page, host="0.0.0.0").status_code == 200
    assert health(obedient, {"host": "other.example"}, host="0.0.0.0").status_code == 403


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [(CHAT, {}, 413), (CHAT, {"Origin": ORIGIN}, 403), ("/v1/nothing", {}, 404)],
)
def test_client_that_sends_all_before_it_reads_gets_the_refusal(http, path, headers, status):
    request = Request(str(http.base_url.join(path)), bytes(LIMITS.body_bytes + 1), headers)
    with pytest.raises(HTTPError) as refused:
        build_opener(ProxyHandler({})).open(request, timeout=60)
    assert refused.value.code == status
    assert json.load(refused.value)["error"]["message"]


def test_client_that_asks_before_it_sends_is_refused_at_once(http):
    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=4) as sock:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: {2**30}"
        sock.sendall(f"{head}\r\n\r\n".encode())
        assert sock.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_listening_beyond_loopback_needs_a_key_or_a_waiver(host):
    with pytest.raises(UserError, match=r"--api-key.*--allow-no-key"):
        bind(HttpSettings(host=host, port=0))


def test_busy_port_gets_one_clear_line():
    with bind(HttpSettings(port=0)) as taken, pytest.raises(UserError, match="is in use"):
        bind(HttpSettings(port=taken.getsockname()[1]))
