import pytest
from anthropic import Anthropic
from anthropic.types import Message

from mlx_fill.server.api.messages.request import MessagesRequest
from mlx_fill.server.values.conversation import AnswerSchema, ToolChoice
from tests.server.api.support import (
    CHAT,
    CITY,
    MESSAGES,
    WEATHER,
    asking,
    call,
    refusal,
    rendered,
    streamed,
    whole,
)

TOOLS = [WEATHER[MESSAGES]]
FULL_REPLY = f"<think>\nHm.\n</think>\nLooking.\n{call(city='Oslo')}"
THINKING = {"type": "enabled", "budget_tokens": 1024}


def conversation(**fields):
    return MessagesRequest.model_validate(asking(MESSAGES, **fields)).conversation()


def test_whole_reply_equals_the_stream_that_the_sdk_collects(http):
    body = asking(MESSAGES, FULL_REPLY, tools=TOOLS, thinking=THINKING, max_tokens=2000)
    kinds = [event["type"] for event in streamed(http, MESSAGES, body) if "delta" not in event]
    assert kinds == ["message_start", *["content_block_start", "content_block_stop"] * 3, "message_stop"]
    count = whole(http, f"{MESSAGES}/count_tokens", body)["input_tokens"]
    with Anthropic(base_url=str(http.base_url), api_key="none").messages.stream(**body) as stream:
        collected = stream.get_final_message()
    for message in (collected, Message.model_validate(whole(http, MESSAGES, body))):
        thinking, text, use = message.content
        assert (thinking.thinking, text.text, use.input) == ("Hm.", "Looking.", {"city": "Oslo"})
        assert thinking.signature
        assert message.stop_reason == "tool_use"
        assert message.usage.cache_read_input_tokens > 0
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count


def test_history_renders_as_chat_does(http):
    body = asking(MESSAGES, FULL_REPLY, tools=TOOLS, system=[{"type": "text", "text": "Be brief."}])
    content = whole(http, MESSAGES, body)["content"]
    result = {
        "type": "tool_result",
        "tool_use_id": content[-1]["id"],
        "content": "No data.",
        "is_error": True,
    }
    body["messages"] += [
        {"role": "assistant", "content": content},
        {"role": "user", "content": [result, {"type": "text", "text": "Go on."}]},
    ]
    past = {"id": content[-1]["id"], "function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
    chat = [
        {"role": "system", "content": "Be brief."},
        body["messages"][0],
        {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": [past]},
        {"role": "tool", "tool_call_id": past["id"], "content": "Error: No data."},
        {"role": "user", "content": "Go on."},
    ]
    assert rendered(http, MESSAGES, body) == rendered(
        http, CHAT, {"messages": chat, "tools": [WEATHER[CHAT]]}
    )


def test_billing_line_never_reaches_the_prompt(http):
    line = "x-anthropic-billing-header: cc_version=2.1; cch=41f0a;"
    blocks = [{"type": "text", "text": line}, {"type": "text", "text": "Be brief."}]
    systems = (blocks, f"{line}\nBe brief.", "Be brief.")
    assert len({rendered(http, MESSAGES, asking(MESSAGES, system=system)) for system in systems}) == 1


def test_stop_sequence_is_reported(http):
    reply = whole(http, MESSAGES, asking(MESSAGES, "One; two", stop_sequences=["!", ";"]))
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (
        "One",
        "stop_sequence",
        ";",
    )


def test_cut_call_is_not_offered_as_runnable(http):
    body = asking(MESSAGES, call(city="far " * 50), tools=TOOLS, max_tokens=30)
    reply = whole(http, MESSAGES, body)
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
    assert streamed(http, MESSAGES, body)[-2]["delta"]["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(
    ("fields", "effort", "budget"),
    [
        ({}, "none", None),
        ({"thinking": THINKING}, "medium", 1024),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, "high", None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "none", None),
    ],
)
def test_thinking_is_off_unless_asked_for(fields, effort, budget):
    got = conversation(**fields)
    assert (got.effort, got.thinking_budget) == (effort, budget)


def test_constraints_reach_the_conversation():
    got = conversation(
        tools=TOOLS,
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        output_config={"format": {"type": "json_schema", "schema": CITY}},
    )
    assert (got.tool_choice, got.answer) == (ToolChoice("required", parallel=False), AnswerSchema(CITY, True))


def test_errors_have_anthropics_shape(http):
    response = http.post(MESSAGES, json=asking(MESSAGES, tools=[{"type": "bash_20250124", "name": "bash"}]))
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert "bash_20250124" in response.json()["error"]["message"]


def test_thread_is_refused_with_the_code_that_the_sdk_falls_back_on(http):
    error = refusal(http, MESSAGES, asking(MESSAGES, thread={"type": "create"}))
    assert error["details"] == {"error_code": "thread_unsupported_request"}
