"""Under `auto`, the client gets the calls that the model wrote. The server only writes markup."""

import json
import random
import re
from dataclasses import replace

import httpx
import pytest

from mlx_fill.parsers import Parser
from mlx_fill.parsers.message import collect
from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.values.conversation import ToolChoice
from tests.parsers.support import FORMATS, calls_of
from tests.support.cards import SHARED, format_card, make_card, markers_in, shared_text
from tests.support.serving import generate, scripted_backend
from tests.support.talk import ask, tool

LEVELS = ("off", "strict", "all")
CASES = SHARED / "cases/meaning.jsonl"
TEMPLATES = sorted({json.loads(line)["template"] for line in CASES.open()}) if CASES.exists() else [""]

TOOLS = (
    tool("delete_note", closed=True, title="string"),
    tool(
        "list_orders",
        closed=True,
        optional=("limit", "note", "start", "status", "ref"),
        shop="string",
        limit={"type": "integer", "maximum": 100},
        note={"type": "string", "maxLength": 4},
        start={"type": "string", "format": "date-time"},
        status={"enum": ["open"]},
        ref={"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 0}]},
    ),
    tool("ping", closed=True),
)
# One of each way in which a model's call has been seen to break its schema.
STRAYS = [
    ("read_note", {"title": "Taxes"}),
    ("delete_notes", {"title": "Taxes"}),
    ("delete_note", {}),
    ("delete_note", {"title": "Taxes", "mode": "soft"}),
    ("delete_note", {"title_text": "Taxes"}),
    ("delete_note", {"title": 'rm -r build/"old copy"'}),
    ("list_orders", {"shop": "Oslo", "limit": 250, "note": "All but production", "ref": "3f2a9c"}),
    ("list_orders", {"start": "2027-03-04T09:30:00", "status": "shut", "limit": None}),
    ("ping", {"host": "a"}),
]


def parsed(card, backend, conversation, ids):
    parser = Parser(card.detection.format, conversation.tools, special=frozenset(backend.vocabulary.control))
    control = backend.vocabulary.control
    pieces = re.split(f"({backend.vocabulary.control_pattern.pattern})", backend.decode(ids))
    events = [event for piece in pieces for event in parser.feed(piece, piece in control)]
    return calls_of(collect(events + parser.finish()))


@pytest.mark.parametrize("name", FORMATS)
def test_the_calls_are_what_the_parser_makes_of_the_models_own_text(name):
    card, chance, replies = format_card(name), random.Random(name), {}
    oracle = card.template.oracle()
    with scripted_backend(replies, card, fill=chance.choice(LEVELS[1:])) as backend:
        for number, stray in enumerate(STRAYS):
            calls = [ToolCall("call00001", *call) for call in (stray, chance.choice(STRAYS))]
            text = oracle.reply(calls[: chance.randint(1, 2)]) or oracle.reply(calls[:1])
            text = text.replace('\\"', '"') if chance.random() < 0.5 else text
            conversation = ask(f"Go {number}.", tools=TOOLS)
            replies[backend.render(conversation)[0]] = text
            reply, ids = generate(backend, conversation), backend.encode(text)
            own = ids[: min(ids.index(eos) for eos in backend.vocabulary.eos if eos in ids)]
            assert calls_of(reply.message) == parsed(card, backend, conversation, own), text
            assert not reply.tally.overruled
        assert calls_of(reply.message)[0] == STRAYS[-1]


@pytest.mark.parametrize("name", FORMATS)
def test_without_parallel_calls_the_first_is_the_last(name):
    card, calls = format_card(name), [ToolCall("call00001", "ping", {}), ToolCall("call00002", *STRAYS[3])]
    text = card.template.oracle().reply(calls)
    with scripted_backend(text.replace("<|call|>", "<|end|>"), card) as backend:
        for mode in ("auto", "required"):
            conversation = replace(ask("Go.", tools=TOOLS), tool_choice=ToolChoice(mode, parallel=False))
            reply = generate(backend, conversation)
            assert (calls_of(reply.message), reply.finish.reason) == ([("ping", {})], "tool_calls")


@pytest.mark.parametrize("fill", LEVELS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_each_reported_case_gets_a_right_result(serve, template, fill):
    cases = map(json.loads, shared_text("cases/meaning.jsonl").splitlines())
    source, replies = shared_text(f"templates/{template}.jinja"), {}
    card = make_card(source, markers_in(source), eos=("<|call|>",))
    with httpx.Client(base_url=serve(replies, card, fill=fill).url, timeout=60, trust_env=False) as http:
        for case in (case for case in cases if case["template"] == template):
            body = {"messages": [{"role": "user", "content": case["user"]}], "tools": case["tools"]}
            replies[http.post("chat/completions/render", json=body).json()["prompt"]] = case["output"]
            [choice] = http.post("chat/completions", json=body | {"return_tokens": True}).json()["choices"]
            calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
            assert [call | {"arguments": json.loads(call["arguments"])} for call in calls] in case["right"]
            written = b"".join(bytes(token["bytes"]) for token in choice["tokens"]).decode()
            assert written == case["output"].removesuffix("<|call|>"), case["id"]
            assert calls or choice["message"]["content"] == case["output"], case["id"]


def test_overruled_tokens_are_counted_in_usage_and_the_log(serve, caplog):
    caplog.set_level("INFO", "mlx_fill.requests")
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 100}}, "required": ["n"]}
    body = {
        "messages": [{"role": "user", "content": "Go."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    with httpx.Client(base_url=serve('{"n": 250}').url, trust_env=False) as http:
        reply = http.post("chat/completions", json=body).json()
        http.get("models")  # By now the request's line is in the log.
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["fill"]["overruled"]) == (
        '{"n": 100}',
        1,
    )
    assert "overruled=1" in caplog.text
