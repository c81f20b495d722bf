import json
import re
from dataclasses import replace
from itertools import groupby

import pytest
from openai.types.responses import Response

from mlx_fill.server.api.http.limits import RequestLimits
from mlx_fill.server.api.responses.store import Store
from tests.server.api.support import (
    CHAT,
    RESPONSES,
    WEATHER,
    asking,
    call,
    client_for,
    obey,
    refusal,
    rendered,
    streamed,
    whole,
)
from tests.support.cards import make_card

TOOLS = [WEATHER[RESPONSES]]
FULL_REPLY = f"<think>\nHm.\n</think>\nLooking.\n{call(city='Oslo')}"
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
CLOCK = {
    "type": "namespace",
    "name": "clock",
    "description": "Time.",
    "tools": [{"type": "function", "name": "now"}],
}


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def test_stream_is_the_full_sequence_and_ends_in_the_whole_reply(http):
    body = asking(RESPONSES, FULL_REPLY, tools=TOOLS)
    events = streamed(http, RESPONSES, body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in events)] == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "reasoning_text.delta",
        "reasoning_text.done",
        "content_part.done",
        "output_item.done",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "output_item.added",
        "function_call_arguments.delta",
        "function_call_arguments.done",
        "output_item.done",
        "completed",
    ]
    output = events[-1]["response"]["output"]
    pieces = [
        "".join(e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]) for item in output
    ]
    assert pieces == ["Hm.", "Looking.", output[2]["arguments"]]
    reply = whole(http, RESPONSES, body)
    assert Response.model_validate(reply).output_text == "Looking."
    assert without_ids(reply["output"]) == without_ids(output)


def test_replayed_items_and_a_stored_response_render_as_chat_does(http):
    body = asking(RESPONSES, FULL_REPLY, tools=TOOLS)
    first = whole(http, RESPONSES, body | {"instructions": "These do not carry over."})
    call_id = first["output"][2]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "Rain."}
    chat = asking(CHAT, FULL_REPLY, tools=[WEATHER[CHAT]])
    past = {"id": call_id, "function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
    chat["messages"] += [
        {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": [past]},
        {"role": "tool", "tool_call_id": call_id, "content": "Rain."},
    ]
    replayed = body | {"input": [*body["input"], *first["output"], result]}
    stored = body | {"input": [result], "previous_response_id": first["id"]}
    assert (
        rendered(http, RESPONSES, replayed) == rendered(http, RESPONSES, stored) == rendered(http, CHAT, chat)
    )


def test_chain_of_stored_responses_keeps_every_turn(http):
    previous = None
    for word in ("Alpha", "Beta", "Gamma"):
        previous = whole(http, RESPONSES, asking(RESPONSES, word, previous_response_id=previous))["id"]
    prompt = rendered(http, RESPONSES, asking(RESPONSES, previous_response_id=previous))
    assert re.findall(r"assistant\n(\w+)", prompt) == ["Alpha", "Beta", "Gamma"]


def test_response_that_was_not_stored_cannot_be_continued(http):
    gone = whole(http, RESPONSES, asking(RESPONSES, store=False))["id"]
    error = refusal(http, RESPONSES, asking(RESPONSES, previous_response_id=gone))
    assert (error["param"], error["code"]) == ("previous_response_id", "previous_response_not_found")


@pytest.mark.parametrize("limits", [RequestLimits(stored_responses=2), RequestLimits(stored_bytes=60)])
def test_store_drops_the_least_recently_used(limits):
    store = Store(limits)
    for name in "abc":
        store.keep(b"[]", {"id": name, "output": []})
        store.history("a")
    assert [store.history(name) for name in "abc"] == [[], None, []]


def test_custom_tool_takes_plain_text_and_replays(http):
    text = '*** Begin "Patch"\n+é'
    body = asking(RESPONSES, call("patch", input=text), tools=[PATCH])
    events = streamed(http, RESPONSES, body)
    (item,) = events[-1]["response"]["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "patch", text)
    assert "".join(event.get("delta", "") for event in events) == text
    body["input"] += [
        item,
        {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Applied."},
    ]
    prompt = rendered(http, RESPONSES, body)
    assert all(part in prompt for part in ("start: /.+/", json.dumps(text, ensure_ascii=False), "Applied."))


def test_namespaced_call_comes_back_with_its_namespace_and_replays(http):
    body = asking(RESPONSES, call("clock__now"), tools=[CLOCK, {"type": "function", "name": "now"}])
    (item,) = streamed(http, RESPONSES, body)[-1]["response"]["output"]
    assert (item["namespace"], item["name"]) == ("clock", "now")
    body["input"] += [item, {"type": "function_call_output", "call_id": item["call_id"], "output": "Noon."}]
    assert call("clock__now") in rendered(http, RESPONSES, body)


def test_tools_declared_in_the_input_are_offered(http):
    body = asking(RESPONSES, call(city="Oslo"))
    body["input"].insert(0, {"type": "additional_tools", "role": "developer", "tools": TOOLS})
    assert whole(http, RESPONSES, body)["output"][0]["name"] == "get_weather"


def test_hosted_tool_is_left_out_and_the_reply_shows_it(http):
    reply = whole(http, RESPONSES, asking(RESPONSES, tools=[{"type": "web_search"}, *TOOLS]))
    assert [tool["name"] for tool in reply["tools"]] == ["get_weather"]


def test_cut_call_is_never_done(http):
    body = asking(RESPONSES, call(city="far " * 50), tools=TOOLS, max_output_tokens=30)
    events = streamed(http, RESPONSES, body)
    kinds = [event["type"] for event in events]
    assert "response.function_call_arguments.delta" in kinds
    assert not any(kind.endswith(".done") for kind in kinds)
    for reply in (events[-1]["response"], whole(http, RESPONSES, body)):
        assert (reply["status"], reply["output"]) == ("incomplete", [])


def test_reply_repeats_its_request_in_the_fields_that_open_responses_requires(http):
    answer = {"type": "json_schema", "name": "a", "description": "", "schema": {"const": 1}, "strict": True}
    sent = {"top_p": 0.5, "presence_penalty": 0.25, "text": {"format": answer}, "prompt_cache_key": "k"}
    events = streamed(http, RESPONSES, asking(RESPONSES, "1", reasoning={"effort": "low"}, **sent))
    first, last = events[0]["response"], events[-1]["response"]
    assert first.keys() == last.keys() and last.items() >= sent.items()
    assert last["reasoning"] == {"effort": "low", "summary": None}
    assert first["completed_at"] is None and last["completed_at"] >= last["created_at"]


def test_reply_tells_the_sampling_that_the_model_chose(serve):
    card = replace(make_card(), generation={"temperature": 0.6, "top_p": 0.95})
    with client_for(serve(obey, card)) as http:
        for sent, told in (({}, (0.6, 0.95)), ({"temperature": 0}, (0, 0.95)), ({"top_p": 0}, (0.6, 0))):
            events = streamed(http, RESPONSES, asking(RESPONSES, **sent))
            for response in (events[0]["response"], events[-1]["response"]):
                assert (response["temperature"], response["top_p"]) == told


def test_client_of_open_responses_gets_its_names_for_reasoning(http):
    body = asking(RESPONSES, FULL_REPLY, stream=True)
    stream = http.post(RESPONSES, json=body, headers={"OpenResponses-Version": "latest"}).text
    names = set(re.findall(r"^event: response\.(reasoning.*)", stream, re.MULTILINE))
    assert names == {"reasoning.delta", "reasoning.done"}


def test_logprobs_come_when_included(http):
    body = asking(RESPONSES, "One two", include=["message.output_text.logprobs"])
    (part,) = streamed(http, RESPONSES, body)[-1]["response"]["output"][0]["content"]
    assert [entry["token"] for entry in part["logprobs"]] == ["One", " two"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"content": "Whose?"}]}, "input"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"tools": [CLOCK | {"tools": [{"name": "now"}] * 600}] * 2}, "tools"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0]"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
    ],
)
def test_bad_field_is_named_in_the_dialects_own_words(http, fields, param):
    assert refusal(http, RESPONSES, asking(RESPONSES) | fields)["param"] == param
