"""Why a request was slow, and why it failed, in the log and in /status."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_fill.parsers import Parser
from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.monitor.phrases import cause_of
from mlx_fill.server.api.monitor.speedometer import Speedometer
from mlx_fill.server.engine.cache.folder import Folder
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.models.registry import chat_model
from tests.server.api.support import CHAT, asking, client_for, eventually, refusal, streamed, whole
from tests.support.cards import make_card
from tests.support.encoders import write_encoder
from tests.support.serving import backend_for, http_server, models_server, scripted_server
from tests.support.tiny import save_tiny, tiny, tiny_card

SECRET = "Secretville"
STORY = " ".join(f"{SECRET} has {number} bridges." for number in range(12))


@pytest.fixture(autouse=True)
def whole_log(caplog):
    caplog.set_level(logging.INFO, "mlx_fill")


def status(http):
    return http.get("/status").json()


def latest(http):
    eventually(lambda: not status(http)["live"])
    return status(http)["recent"][0]


def chat(*texts, system=STORY, tools=(), **fields):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    declared = [
        {"type": "function", "function": {"name": name, "description": about}} for name, about in tools
    ]
    return {"messages": [{"role": "system", "content": system}, *turns], "tools": declared} | fields


def miss(http, body):
    whole(http, CHAT, body)
    return latest(http)["cache_miss"]


def test_request_waits_then_reads_with_progress_then_writes(serve, monkeypatch):
    served = serve("One two three four.", prefill_chunk=64, max_batch=1, fill="off")
    passes, forward = threading.Semaphore(0), Model.forward
    monkeypatch.setattr(Model, "forward", lambda *args: passes.acquire(timeout=20) and forward(*args))
    with client_for(served) as http, ThreadPoolExecutor() as pool:

        def live(*states):
            eventually(lambda: tuple(row["outcome"] for row in status(http)["live"]) == states)
            return status(http)["live"]

        first = pool.submit(whole, http, CHAT, chat("Hi."))
        (row,) = live("reading")
        assert (row["read_tokens"], row["cached_share"]) == (0, 0)
        pool.submit(whole, http, CHAT, chat("Hi."))
        eventually(
            lambda: status(http)["live"][0]["outcome"] == "waiting" and status(http)["load"]["waiting"]
        )
        for read in range(64, row["prompt_tokens"], 64):
            passes.release()
            eventually(lambda read=read: status(http)["live"][1]["read_tokens"] == read)
        passes.release()
        waiting, _ = live("waiting", "writing")
        assert waiting["prompt_tokens"] == row["prompt_tokens"] > 64
        passes.release(1000)
        assert first.result()["usage"]["prompt_tokens"] == row["prompt_tokens"]
        ended = latest(http)
    assert ended["queue_seconds"] >= waiting["queue_seconds"] > 0
    assert (ended["finish_reason"], ended["cache_miss"]) == ("stop", None) and ended["cached_share"] > 0.9


def test_request_for_another_model_is_loading_and_embeddings_count(tmp_path, monkeypatch):
    folders = {"a": save_tiny(tmp_path / "a"), "e": write_encoder(tmp_path, "bert")}
    tables = {name: {"model": str(folders[name])} for name in "ea"}
    go, engine = threading.Event(), chat_model.Engine
    with models_server(models=tables, fill="off") as served, client_for(served) as http:
        usage = whole(http, "/v1/embeddings", {"input": "a b c"})["usage"]
        row = latest(http)
        assert (row["outcome"], row["model"], row["prompt_tokens"]) == ("ok", "e", usage["prompt_tokens"])
        monkeypatch.setattr(chat_model, "Engine", lambda *args: go.wait(20) and engine(*args))
        with http.stream("POST", CHAT, json=chat("Hi.", system="", max_tokens=1, stream=True)) as reply:
            eventually(lambda: status(http)["live"][0]["outcome"] == "loading")
            go.set()
            reply.read()
        assert latest(http)["finish_reason"] == "length"


def test_request_is_loading_while_its_cache_comes_from_disk(tmp_path, monkeypatch):
    with scripted_server("Yes.", cache_dir=tmp_path) as served, client_for(served) as http:
        whole(http, CHAT, chat("Hi."))
    go, read = threading.Event(), Folder.read
    monkeypatch.setattr(Folder, "read", lambda *args: go.wait(20) and read(*args))
    with scripted_server("Yes.", cache_dir=tmp_path) as served, client_for(served) as http:
        with http.stream("POST", CHAT, json=chat("Hi.", stream=True)) as reply:
            eventually(lambda: status(http)["live"][0]["outcome"] == "loading")
            go.set()
            reply.read()
        assert latest(http)["cached_share"] > 0.9


def test_cache_miss_names_the_message_or_tool_and_the_token(serve, caplog):
    tools = [("look", "Looks."), ("leap\u2028forged", "Leaps.")]
    with client_for(serve("Yes.")) as http:
        assert miss(http, chat("One?"))["cause"] == "new"
        assert miss(http, chat("One?", "Yes.", "Two?")) is None
        edited = chat("One?", "Yes.", "Three?")
        pair = (whole(http, f"{CHAT}/render", b)["tokens"] for b in (edited, chat("One?", "Yes.", "Two?")))
        token = next(at for at, (new, old) in enumerate(zip(*pair, strict=False)) if new != old)
        assert miss(http, edited) == {
            "cause": "diverged",
            "token": token,
            "place": "message 4 (user)",
            "message": f"The prompt diverged from the cache at token {token}, in message 4 (user).",
        }
        assert miss(http, chat("One?", "Yes.", "Three?", "No.", "Four?"))["place"] == "message 5 (assistant)"
        assert miss(http, chat("One?", system=f"At noon: {STORY}"))["place"] == "message 1 (system)"
        miss(http, chat("One?", tools=tools))
        assert miss(http, chat("One?", tools=[tools[0], (tools[1][0], "Jumps.")]))["place"].startswith(
            "tool 2 (leap"
        )
        assert SECRET not in json.dumps(status(http)) + caplog.text
    assert r"in tool 2 (leap\u2028forged)" in caplog.text and "\u2028" not in caplog.text


def test_evicted_conversation_is_told_from_a_new_one(serve):
    served = serve("Yes.")
    with client_for(served) as http:
        miss(http, chat("One?"))
        prefixes = served.backend._engine._parts.prefixes
        eventually(lambda: prefixes.entries)
        prefixes.remove(*prefixes.entries)
        assert miss(http, chat("One?", "Yes.", "Two?"))["cause"] == "evicted"


def test_recurrent_model_says_that_it_had_no_checkpoint():
    with (
        backend_for(lambda: tiny("qwen3_5"), tiny_card(), fill="off") as backend,
        http_server(backend) as served,
        client_for(served) as http,
    ):
        miss(http, chat(f"{STORY} One?", system="Hi.", max_tokens=1))
        found = miss(http, chat(f"{STORY} Two?", system="Hi.", max_tokens=1))
    assert (found["cause"], found["place"]) == ("no_checkpoint", "message 2 (user)")


def test_every_refusal_has_its_code_and_cause(serve, caplog):
    served = serve("Yes.", api_key="sesame")
    with client_for(served, headers={"x-api-key": "sesame"}) as http:
        for path, options, code, cause in (
            ("/no%0Aroute", {}, 404, "Not Found"),
            ("/status", {}, 405, "Method Not Allowed"),
            (CHAT, {"headers": {"x-api-key": "wrong"}}, 401, "API key"),
            (CHAT, {"headers": {"origin": "https://example.com"}}, 403, "--allowed-origins"),
            (CHAT, {"json": chat("Hi.", temperature=-1)}, 400, "temperature"),
            ("/tokenize", {"content": "{"}, 400, "JSON"),
            ("/v1/embeddings", {"json": {"input": "a"}}, 404, "no embedding model"),
        ):
            assert http.post(path, **options).status_code == code
            row, line = latest(http), caplog.messages[-1]
            assert (row["outcome"], row["error"]["status"]) == ("refused", code)
            assert cause in row["error"]["message"] and cause in line and "\n" not in line
            assert f"refused {code} {row['error']['code']}" in line
        http.post("/status")
        assert (latest(http)["repeats"], len(status(http)["recent"])) == (2, 7)
        assert "route" not in http.get("/metrics").text


def test_errors_that_quote_a_request_reach_only_its_client(serve, caplog, monkeypatch):
    template = make_card().template.source
    fussy = "{% if 'ville' in messages[-1].content %}{{ raise_exception(messages[-1].content) }}{% endif %}"
    with client_for(serve("Yes.", make_card(fussy + template))) as http:
        assert SECRET in refusal(http, CHAT, chat(SECRET))["message"]
        refusal(http, CHAT, chat("Hi.", guided_grammar=f"start: {SECRET}"))
        refusal(http, CHAT, chat("Hi.", modalities=[SECRET]))
        monkeypatch.setattr(Parser, "feed", lambda *_, **__: int(STORY))
        assert SECRET in refusal(http, CHAT, chat("Hi."), 500)["message"]
        assert latest(http)["outcome"] == "error"
        assert SECRET not in json.dumps(status(http)) + caplog.text
    assert "ValueError at" in caplog.text


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("9 is over the limit 'tools' of 8", "9 is over the limit 'tools' of 8"),
        ("This model's tool 'look' fails", "This model's tool 'look' fails"),
        (
            "role: must be 'user', 'tool' or 'system', not 'x'",
            "role: must be 'user', 'tool' or 'system', not '...'",
        ),
        ("Image 1 \"Bob's\" and 'cut sho", "Image 1 '...' and '...'"),
    ],
)
def test_names_stay_in_a_cause_and_other_quotations_go(message, shown):
    assert cause_of(ApiError(400, message)) == shown


def test_grammar_that_no_token_can_continue_is_the_clients_fault(http):
    body = asking(CHAT, guided_regex="a\0")
    error = refusal(http, CHAT, body)
    assert (error["code"], error["param"]) == ("grammar_dead_end", "guided_regex")
    assert "No token" in error["message"] and latest(http)["error"]["status"] == 400
    assert streamed(http, CHAT, body)[-1]["error"] == error


def test_speed_is_that_of_the_last_seconds():
    speed = Speedometer(100.0)
    for second in range(100, 110):
        speed.add(30, second + 0.5)
    assert speed.present(110.0) == 30
    assert speed.present(113.0) == 0
    assert speed.history(113.0)[-14:] == [0, *[30] * 10, 0, 0, 0]
    assert not any(speed.history(10_000.0))
