"""Against a stand-in for Hugging Face on loopback."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.hf_api import api
from huggingface_hub.utils import _http

from mlx_fill.configs.errors import UserError
from mlx_fill.server.models import hub

MODEL = "maker/model"
OLD, NEW = "a" * 40, "b" * 40
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        state = self.server.state
        state.paths.append(self.path)
        if state.silent_on and state.silent_on in self.path:
            state.over.wait()
            return
        files = {"config.json": b"{}"} | {name: f"{name} {state.revision}".encode() for name in SHARDS}
        if state.page:
            body = state.page
        elif "/tree/" in self.path:
            listed = [{"type": "file", "path": n, "size": len(b), "oid": digest(b)} for n, b in files.items()]
            body = json.dumps(listed).encode()
        elif "/api/" in self.path:
            body = json.dumps({"id": MODEL, "sha": state.revision}).encode()
        else:
            body = files[self.path.rpartition("/")[2]]
        self.send_response(state.status)
        for header in (
            ("content-length", len(body)),
            ("etag", digest(body)),
            ("x-repo-commit", state.revision),
        ):
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            for start in range(0, len(body), 8):
                state.over.wait(state.pause * self.path.endswith(".safetensors"))
                self.wfile.write(body[start : start + 8])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def mock(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.state = state = SimpleNamespace(
        revision=OLD, status=200, page=None, silent_on=None, pause=0, paths=[], over=threading.Event()
    )
    url = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(api, "endpoint", url)
    monkeypatch.setattr(
        _http, "time", SimpleNamespace(sleep=lambda _: None)
    )  # Between the library's retries.
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield state
    state.over.set()
    server.shutdown()
    server.server_close()


def start():
    """What a new process asks for as it starts to serve."""
    hub._revision_to_update_to.cache_clear()
    hub.locate(MODEL, weights=False, code=False)
    return hub.locate(MODEL, weights=True, code=False)


def test_silent_hub_delays_a_cached_model_once_and_briefly(mock, caplog):
    folder = start()
    mock.silent_on, mock.paths, began = "/", [], time.monotonic()
    assert start() == folder
    assert time.monotonic() - began < 5
    assert len(mock.paths) == caplog.text.count(f"Using the cached copy of {MODEL}") == 1


@pytest.mark.parametrize("fault", [{"status": 503}, {"status": 404}, {"page": b"<html>Sign in</html>"}])
def test_failing_hub_leaves_the_cached_copy_and_names_an_uncached_model(mock, caplog, fault):
    folder = start()
    vars(mock).update(fault)
    assert start() == folder
    assert "Using the cached copy" in caplog.text
    with pytest.raises(UserError, match=r"'maker/other' .* not fully cached"):
        hub.locate("maker/other", weights=True, code=False)


@pytest.mark.parametrize(
    ("silent_on", "cause"), [("/", r"no answer from .* 0\.5 s"), ("/tree/", "timed out")]
)
def test_silent_hub_ends_in_an_error_for_an_uncached_model(mock, monkeypatch, silent_on, cause):
    monkeypatch.setattr(hub, "UNCACHED_WAIT_SECONDS", 0.5 if silent_on == "/" else 20)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    mock.silent_on = silent_on
    with pytest.raises(UserError, match=cause):
        start()


@pytest.mark.parametrize("has_file_list", [True, False])
def test_copy_that_lacks_a_shard_is_not_used(mock, tmp_path, has_file_list):
    (start() / SHARDS[1]).unlink()
    if not has_file_list:
        next(tmp_path.glob("*/trees/*.json")).unlink()
    mock.status = 503
    with pytest.raises(UserError, match="not fully cached"):
        start()


def test_slow_download_outlasts_every_timeout(mock, monkeypatch):
    monkeypatch.setattr(hub, "UNCACHED_WAIT_SECONDS", 1)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    mock.pause = 0.15  # For each of ten pieces.
    assert (start() / SHARDS[1]).read_text() == f"{SHARDS[1]} {OLD}"


def test_update_replaces_the_cached_copy_only_once_it_is_whole(mock):
    start()
    mock.revision = NEW
    hub._revision_to_update_to.cache_clear()
    assert hub.locate(MODEL, weights=False, code=False).name == NEW
    for status, revision in ((503, OLD), (200, NEW), (503, NEW)):
        mock.status = status
        assert start().name == revision


def test_offline_mode_asks_nothing_and_warns_of_nothing(mock, monkeypatch, caplog):
    folder = start()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    mock.paths = []
    assert (start(), mock.paths, "cached copy" in caplog.text) == (folder, [], False)
