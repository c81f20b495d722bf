import json

import pytest
from openai import OpenAI
from openai.types.chat import ChatCompletion

from mlx_fill.server.api.chat.request import ChatRequest
from mlx_fill.server.values.conversation import AnswerSchema, ToolChoice
from tests.server.api.support import (
    CHAT,
    CITY,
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
from tests.support.cards import CHATML, make_card

TOOLS = [WEATHER[CHAT]]
NAMED = {"type": "function", "function": {"name": "get_weather"}}


def deltas(chunks):
    return [choice["delta"] for chunk in chunks for choice in chunk["choices"]]


def conversation(**fields):
    return ChatRequest.model_validate(asking(CHAT, **fields)).conversation()


def test_stream_has_one_id_the_role_first_and_usage_last(http):
    chunks = streamed(http, CHAT, asking(CHAT, "One two three.", stream_options={"include_usage": True}))
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert {chunk["model"] for chunk in chunks} == {"scripted"}
    assert [i for i, delta in enumerate(deltas(chunks)) if "role" in delta] == [0]
    assert [chunk["choices"] for chunk in chunks if "usage" in chunk] == [chunks[-1]["choices"]] == [[]]
    assert "".join(delta.get("content", "") for delta in deltas(chunks)) == "One two three."
    assert not any("tool_calls" in delta for delta in deltas(chunks))


def test_stream_has_no_usage_unless_asked(http):
    assert not any("usage" in chunk for chunk in streamed(http, CHAT, asking(CHAT)))


def test_first_delta_of_a_call_has_its_id_and_whole_name(http):
    chunks = streamed(http, CHAT, asking(CHAT, call(city="Lisbon"), tools=TOOLS))
    first, *rest = [delta["tool_calls"][0] for delta in deltas(chunks) if "tool_calls" in delta]
    assert first.pop("id").startswith("call_")
    assert first == {"index": 0, "type": "function", "function": {"name": "get_weather", "arguments": ""}}
    assert json.loads("".join(piece["function"]["arguments"] for piece in rest)) == {"city": "Lisbon"}
    assert not any(delta.get("content") for delta in deltas(chunks))


def test_whole_reply_equals_the_stream_that_the_sdk_collects(http):
    reply = f"<think>\nTwo cities.\n</think>\nLooking é🙂\u2028.\n{call(city='Oslo')}\n{call(city='Rome')}"
    body = asking(CHAT, reply, tools=TOOLS)
    with OpenAI(base_url=f"{http.base_url}/v1", api_key="none").chat.completions.stream(**body) as stream:
        collected = stream.get_final_completion().choices[0]
    for choice in (collected, ChatCompletion.model_validate(whole(http, CHAT, body)).choices[0]):
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Two cities.", "Looking é🙂\u2028.")
        assert [json.loads(c.function.arguments)["city"] for c in message.tool_calls] == ["Oslo", "Rome"]
        assert len({c.id for c in message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"


def test_cut_call_is_not_offered_as_runnable(http):
    body = asking(CHAT, call(city="far " * 50), tools=TOOLS, max_tokens=30)
    choice = whole(http, CHAT, body)["choices"][0]
    assert "tool_calls" not in choice["message"]
    chunks = streamed(http, CHAT, body)
    assert any("tool_calls" in delta for delta in deltas(chunks))
    assert choice["finish_reason"] == chunks[-1]["choices"][0]["finish_reason"] == "length"


def test_usage_accounts_for_fill_and_the_reused_prefix(http):
    body = asking(CHAT, call(city="Faro"), tools=TOOLS)
    whole(http, CHAT, body)
    usage = whole(http, CHAT, body)["usage"]
    assert usage["prompt_tokens"] == whole(http, f"{CHAT}/render", body)["count"]
    assert 0 < usage["prompt_tokens_details"]["cached_tokens"] <= usage["prompt_tokens"]
    assert usage["fill"].keys() == {"asserted", "guessed", "accepted", "overruled", "forward_passes"}
    assert usage["fill"]["asserted"] > 0
    assert sum(usage["fill_details"]["passes_by_width"].values()) == usage["fill"]["forward_passes"]


def test_prediction_is_counted(http):
    text = "The quick brown fox jumps over the lazy dog, twice a day and thrice on Sundays."
    usage = whole(http, CHAT, asking(CHAT, text, prediction={"type": "content", "content": text}))["usage"]
    source, details = usage["fill_details"]["sources"]["prediction"], usage["completion_tokens_details"]
    assert details["accepted_prediction_tokens"] == source["accepted"] > 5
    assert details["rejected_prediction_tokens"] == source["guessed"] - source["accepted"]


def test_choices_share_one_prompt_count(http):
    one, three = (whole(http, CHAT, asking(CHAT, n=n)) for n in (1, 3))
    assert [(c["index"], c["message"]["content"]) for c in three["choices"]] == [
        (i, "Hello.") for i in range(3)
    ]
    assert three["usage"]["prompt_tokens"] == one["usage"]["prompt_tokens"]
    assert three["usage"]["completion_tokens"] == 3 * one["usage"]["completion_tokens"]


def test_logprobs_are_the_same_streamed_and_whole(http):
    body = asking(CHAT, "Olá 🙂", logprobs=True, top_logprobs=2)
    entries = ChatCompletion.model_validate(whole(http, CHAT, body)).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).startswith("Olá 🙂".encode())
    assert {len(entry.top_logprobs) for entry in entries} == {2}
    parts = [chunk["choices"][0].get("logprobs") for chunk in streamed(http, CHAT, body)]
    assert [e["bytes"] for part in parts if part for e in part["content"]] == [e.bytes for e in entries]


@pytest.mark.parametrize(("keep", "expected"), [(False, "One two"), (True, "One two;")])
def test_stop_string_ends_the_reply(http, keep, expected):
    body = asking(CHAT, "One two; three", stop=";", include_stop_str_in_output=keep)
    assert whole(http, CHAT, body)["choices"][0]["message"]["content"] == expected


def test_final_assistant_message_is_continued_only_on_request(http):
    body = asking(CHAT, "One two three")
    body["messages"].append({"role": "assistant", "content": "One two"})
    for switch in ({"continue_final_message": True}, {"add_generation_prompt": False}):
        assert whole(http, CHAT, body | switch)["choices"][0]["message"]["content"] == " three"
    for switch in ({}, {"continue_final_message": False}, {"add_generation_prompt": True}):
        assert rendered(http, CHAT, body | switch).endswith("One two<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ({"city": "Oslo"}, {"city": "Oslo"}),
        ('{"city":"\\ud83d"}', {"city": "\ufffd"}),
        ("", {}),
        (None, {}),
        ('{"city": "Os', {"arguments": '{"city": "Os'}),
        ("[1]", {"arguments": "[1]"}),
        ("[" * 5000, {"arguments": "[" * 5000}),
    ],
    ids=range(7),
)
def test_arguments_in_the_history_may_have_any_shape(http, arguments, shown):
    past = {"id": "a", "function": {"name": "get_weather", "arguments": arguments}}
    body = asking(CHAT, tools=TOOLS)
    body["messages"] += [{"role": "assistant", "tool_calls": [past]}, {"role": "tool", "tool_call_id": "a"}]
    assert f'"arguments": {json.dumps(shown, ensure_ascii=False)}' in rendered(http, CHAT, body)


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ("none", ToolChoice("none")),
        ("required", ToolChoice("required")),
        (NAMED, ToolChoice("required", ("get_weather",), parallel=False)),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}},
            ToolChoice("auto", ("get_weather",)),
        ),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}, ToolChoice("none")),
    ],
)
def test_every_form_of_tool_choice_is_understood(sent, meant):
    assert conversation(tools=TOOLS, tool_choice=sent).tool_choice == meant


def test_constraints_and_sampling_reach_the_conversation():
    got = conversation(
        response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": CITY, "strict": True}},
        max_tokens=5,
        max_completion_tokens=7,
        top_k=-1,
        logit_bias={"12": -100},
        thinking_token_budget=9,
    )
    assert (got.answer, got.limits.max_tokens, got.thinking_budget) == (AnswerSchema(CITY, True), 7, 9)
    assert (got.sampling.top_k, got.sampling.logit_bias, got.sampling.temperature) == (0, {12: -100}, None)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stop": 5}, "stop"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        ({"tool_choice": NAMED}, "tool_choice"),
        ({"tool_choice": {"type": "function"}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"functions": [{"name": "a"}]}, "functions"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
    ],
)
def test_bad_field_is_named_before_the_stream_opens(http, fields, param):
    assert refusal(http, CHAT, asking(CHAT, stream=True) | fields)["param"] == param


def test_top_k_beyond_the_vocabulary_is_served(http):
    body = asking(CHAT, top_k=100_000, temperature=1)
    assert whole(http, CHAT, body)["choices"][0]["message"]["content"] == "Hello."


def test_citations_name_the_documents(serve):
    template = "{% for d in documents or [] %}{{ d.text }}{% endfor %}" + CHATML
    card = make_card(template, format_name="cohere_cmd3")
    reply = "<|START_RESPONSE|>It is <co>warm</co: 0:[1]> and <co>dry</co: 0:[0,7]>.<|END_RESPONSE|>"
    body = asking(CHAT, reply, documents=["Dry.", {"id": "report", "text": "Warm."}])
    with client_for(serve(obey, card)) as http:
        message = whole(http, CHAT, body)["choices"][0]["message"]
        pieces = [
            citation
            for delta in deltas(streamed(http, CHAT, body))
            for citation in delta.get("citations", ())
        ]
    assert message["citations"] == pieces
    assert [message["content"][c["start"] : c["end"]] for c in pieces] == ["warm", "dry"]
    assert [[source["id"] for source in c["sources"]] for c in pieces] == [["report"], ["doc:0", None]]
