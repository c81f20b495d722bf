"""How a reply ends when the model, the client or the server does not play along."""

import asyncio
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from mlx_fill.parsers import Parser
from mlx_fill.parsers.events import ArgumentsDelta, CallEnd, CallStart
from mlx_fill.server.api.chat import writer as chat
from mlx_fill.server.api.chat.request import ChatRequest
from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.limits import LIMITS
from mlx_fill.server.api.messages import writer as messages
from mlx_fill.server.api.messages.request import MessagesRequest
from mlx_fill.server.api.responses.exchanges import Responses
from mlx_fill.server.api.responses.request import ResponsesRequest
from mlx_fill.server.api.service.update_queue import UpdateQueue
from mlx_fill.server.api.shared.dialect import RequestContext
from mlx_fill.server.values.generation import Finish, Tally, Update
from tests.server.api.support import (
    CHAT,
    DIALECTS,
    MESSAGES,
    RESPONSES,
    asking,
    client_for,
    events_of,
    eventually,
    refusal,
    streamed,
    whole,
)


@contextmanager
def open_stream(http, path, reply="Hello."):
    with http.stream("POST", path, json=asking(path, reply, stream=True)) as response:
        yield events_of(path, response.iter_lines())


def error_message(events):
    (error,) = [event.get("error", event) for event in events if "error" in (event.get("type"), *event)]
    return error["message"]


def test_long_wait_is_filled_with_real_events(stalled):
    served, _ = stalled(heartbeat_seconds=0.01)
    with client_for(served) as http:
        for path, key, idle in (
            (CHAT, "choices", [{"index": 0, "delta": {}, "finish_reason": None}]),
            (RESPONSES, "type", "response.in_progress"),
            (MESSAGES, "type", "ping"),
        ):
            with open_stream(http, path) as events:
                assert [next(events)[key] for _ in range(5)][1:] == [idle] * 4


@pytest.mark.parametrize("stream", [True, False])
def test_disconnect_stops_the_work(stalled, stream):
    served, go = stalled()
    steps, start = [], served.backend.start
    served.backend.start = lambda asked, deliver: start(asked, lambda u: (steps.append(u), deliver(u)))
    body = json.dumps(asking(CHAT, "a b " * 100, stream=stream)).encode()
    with client_for(served) as http:
        with socket.create_connection((http.base_url.host, http.base_url.port)) as sock:
            head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            sock.sendall(head.encode() + body)
            eventually(lambda: http.get("/status").json()["live"])
        eventually(lambda: http.get("/status").json()["recent"])
        assert http.get("/status").json()["recent"][0]["outcome"] == "disconnected"
        go.set()
        served.backend.start = start
        whole(http, CHAT, asking(CHAT, "c d " * 10))
    assert len(steps) < 5


def test_full_queue_gets_429_with_retry_after(stalled):
    served, go = stalled(max_batch=1, max_queue=1)
    with client_for(served) as http, ExitStack() as stack:
        request = asking(CHAT, stream=True)
        *admitted, refused = (stack.enter_context(http.stream("POST", CHAT, json=request)) for _ in range(3))
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert b"--max-queue" in refused.read()
        go.set()
        assert b'"finish_reason":"stop"' in admitted[0].read()


@pytest.mark.parametrize("path", DIALECTS)
def test_fault_in_one_requests_parser_is_its_error_alone(http, monkeypatch, path):
    with monkeypatch.context() as patch:
        patch.setattr(Parser, "feed", lambda *_, **__: 1 / 0)
        assert (
            error_message(streamed(http, path, asking(path)))
            == refusal(http, path, asking(path), 500)["message"]
        )
    assert "Hello." in json.dumps(whole(http, path, asking(path)))


def test_shutdown_lets_open_requests_finish(stalled):
    served, go = stalled(drain_seconds=30)
    with client_for(served) as http, open_stream(http, CHAT) as events:
        served.server.handle_exit(signal.SIGTERM, None)
        eventually(lambda: served.server.started and not served.server.servers[0].is_serving())
        go.set()
        assert list(events)[-1]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(("drain_seconds", "signals"), [(0.1, 1), (60, 2)])
def test_requests_that_outlast_the_drain_end_in_an_error(stalled, drain_seconds, signals):
    served, _ = stalled(drain_seconds=drain_seconds)
    with client_for(served) as http, ThreadPoolExecutor() as pool:
        streams = [pool.submit(streamed, http, path, asking(path)) for path in DIALECTS]
        unstreamed = pool.submit(refusal, http, CHAT, asking(CHAT), 503)
        eventually(lambda: len(http.get("/status").json()["live"]) == 4)
        for _ in range(signals):
            served.server.handle_exit(signal.SIGTERM, None)
        told = {error_message(stream.result()) for stream in streams} | {unstreamed.result()["message"]}
        assert told == {"The server is shutting down."}


def test_server_stops_when_the_engine_does(serve):
    served = serve("Hello.")
    served.backend.close()
    eventually(lambda: served.server.started and not served.server.servers[0].is_serving())


def test_client_that_never_reads_is_cut_off():
    async def scenario():
        updates, cancelled = UpdateQueue(), []
        updates.attach(lambda: cancelled.append(True))
        for _ in range(LIMITS.unread_steps):
            updates.deliver(Update(0))
        await asyncio.sleep(0)
        assert not cancelled
        updates.deliver(Update(0))
        await asyncio.sleep(0)
        assert cancelled
        with pytest.raises(ApiError, match="unread_steps"):
            await updates.take(1)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("path", "model", "exchange", "runnable", "cut"),
    [
        (CHAT, ChatRequest, chat.exchange, '"finish_reason": "tool_calls"', '"length"'),
        (
            RESPONSES,
            ResponsesRequest,
            Responses(Mock(context_tokens=1000), Mock()).exchange,
            '"completed"',
            "response.incomplete",
        ),
        (MESSAGES, MessagesRequest, messages.exchange, '"stop_reason": "tool_use"', '"max_tokens"'),
    ],
)
def test_broken_call_beside_a_good_one_is_never_runnable(path, model, exchange, runnable, cut):
    events = (CallStart(0, "good"), ArgumentsDelta(0, "{}"), CallEnd(0))
    events += (CallStart(1, "broken"), ArgumentsDelta(1, '{"a'), CallEnd(1, complete=False))
    update = Update(0, events, finish=Finish("tool_calls", Tally()))

    def run(stream):
        context = RequestContext(SimpleNamespace(name="m"), {})
        writer = exchange(model.model_validate(asking(path, stream=stream)), context).writer
        return [*writer.open(), *writer.write(update), *writer.close()], writer

    assert cut in json.dumps(run(stream=True)[0][-2:])
    reply = json.dumps(run(stream=False)[1].whole())
    assert (runnable in reply, "good" in reply, "broken" in reply) == (True, True, False)
