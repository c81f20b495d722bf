"""A request can hold many megabytes, so it is freed as it ends, and not when the collector next runs."""

import gc
from collections import Counter
from contextlib import suppress

import httpx
import pytest

from mlx_fill.fill.filler import Filler
from mlx_fill.parsers import Parser
from mlx_fill.server.api.shared.fields import Body
from mlx_fill.server.values.conversation import Message
from tests.server.api.every_kind import every_kind_server
from tests.server.api.support import DIALECTS, WEATHER, asking, call, client_for, eventually, obey
from tests.server.api.test_images import body as with_entries
from tests.server.api.test_images import image, user
from tests.server.engine.vision.cases import picture
from tests.server.engine.vision.support import as_url


@pytest.fixture
def left_to_the_collector():
    def count():
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        kinds = (Message, Body, Filler, Parser)
        return Counter(type(each).__name__ for each in gc.garbage if issubclass(type(each), kinds))

    gc.collect()
    gc.disable()
    yield count
    gc.set_debug(0)
    gc.garbage.clear()
    gc.enable()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", DIALECTS)
def test_a_request_is_freed_however_it_ends(serve, path, stream, left_to_the_collector):
    def script(prompt):
        return "word " * 20_000 if "Go on" in prompt else obey(prompt)

    with client_for(serve(script)) as http:
        for body, status in (
            (asking(path, "Hello."), 200),
            (asking(path, call(city="Cork"), tools=[WEATHER[path]]), 200),
            (asking(path, top_p=2), 400),
            (asking(path, "far too long " * 5000), 400),
        ):
            assert http.post(path, json=body | {"stream": stream}).status_code == status
        endless = asking(path, stream=stream)
        endless["input" if "input" in endless else "messages"][0]["content"] = "Go on"
        with suppress(httpx.ReadTimeout), http.stream("POST", path, json=endless, timeout=0.3):
            pass

        def has_ended():
            status = http.get("/status").json()
            return status["recent"][0]["outcome"] == "disconnected" and not status["load"]["running"]

        eventually(has_ended)
        assert not left_to_the_collector()


def test_images_embeddings_and_refused_images_are_freed(tmp_path, left_to_the_collector):
    with every_kind_server(tmp_path, fill="off") as served, client_for(served) as http:
        for path in DIALECTS:
            for source, status in ((as_url(picture(0)), 200), ("data:image/png;base64,AAAA", 400)):
                assert (
                    http.post(path, json=with_entries(path, user(image(path, source)))).status_code == status
                )
        for text, status in (("Some words.", 200), ("far too long " * 5000, 400)):
            assert http.post("/v1/embeddings", json={"input": text}).status_code == status
        eventually(lambda: not http.get("/status").json()["live"])
        assert not left_to_the_collector()
