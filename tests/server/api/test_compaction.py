"""Conversations that outgrow the context: compaction and truncation."""

import pytest
from openai import OpenAI

from mlx_fill.server.api.responses.compaction import REQUEST
from tests.server.api.support import RESPONSES, WEATHER, client_for, refusal, rendered, streamed, whole
from tests.support.cards import make_card
from tests.support.serving import scripted_server

COMPACT = f"{RESPONSES}/compact"
SUMMARY = "We launch on Tuesday."
TALK = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "When do we launch?"},
    {"role": "assistant", "content": "A long deliberation."},
]
NEXT = {"role": "user", "content": "And then?"}
LONG_TALK = [
    {"role": role, "content": f"Turn {number}. " + "word " * 20}
    for number in range(60)
    for role in ("user", "assistant")
]


def script(prompt):
    if REQUEST in prompt:
        return "" if "Say nothing." in prompt else SUMMARY
    return "From the summary." if SUMMARY in prompt else "From the history."


@pytest.fixture(scope="module")
def small():
    with scripted_server(script, make_card(context=2048)) as served, client_for(served) as client:
        yield client


def text_in(response):
    return response["output"][-1]["content"][0]["text"]


def test_compacted_window_stands_for_the_history_on_any_server(small, http):
    sdk = OpenAI(base_url=f"{small.base_url}/v1", api_key="none")
    compacted = sdk.responses.compact(model="any", input=TALK).to_dict(warnings=False)
    assert compacted["object"] == "response.compaction"
    assert [item.get("role", item["type"]) for item in compacted["output"]] == [
        "developer",
        "user",
        "compaction",
    ]
    prompt = rendered(http, RESPONSES, {"input": [*compacted["output"], NEXT]})
    assert all(text in prompt for text in ("Be brief.", "When do we launch?", SUMMARY))
    assert "deliberation" not in prompt
    assert prompt == rendered(http, RESPONSES, {"input": [*TALK, compacted["output"][-1], NEXT]})


def test_trigger_gives_exactly_one_item_from_a_cached_prompt(small):
    body = {"input": [*TALK, NEXT], "tools": [WEATHER[RESPONSES]]}
    before = whole(small, RESPONSES, body)["usage"]["input_tokens"]
    events = streamed(small, RESPONSES, body | {"input": [*body["input"], {"type": "compaction_trigger"}]})
    done = [event["item"]["type"] for event in events if event["type"] == "response.output_item.done"]
    response = events[-1]["response"]
    assert (done, response["status"]) == (["compaction"], "completed")
    assert response["usage"]["input_tokens_details"]["cached_tokens"] > before - 8
    prompt = rendered(small, RESPONSES, {"input": [NEXT], "previous_response_id": response["id"]})
    assert SUMMARY in prompt and "deliberation" not in prompt


def test_loaded_tools_outlive_compaction(small):
    found = {"type": "tool_search_output", "call_id": "a", "tools": [WEATHER[RESPONSES]]}
    window = whole(small, COMPACT, {"model": "any", "input": [*TALK, found]})["output"]
    again = whole(small, COMPACT, {"model": "any", "input": [*window, NEXT]})["output"]
    prompt = rendered(small, RESPONSES, {"input": again})
    assert (prompt.count('"get_weather"'), prompt.count(SUMMARY)) == (1, 1)


@pytest.mark.parametrize(
    "history",
    [LONG_TALK, [*TALK, {"type": "function_call_output", "output": "line\n" * 9000}]],
    ids=["many", "long"],
)
def test_history_that_no_longer_fits_is_still_compacted(small, history):
    assert refusal(small, RESPONSES, {"input": history})["code"] == "context_length_exceeded"
    window = whole(small, COMPACT, {"model": "any", "input": history})["output"]
    assert text_in(whole(small, RESPONSES, {"input": [*window, NEXT]})) == "From the summary."


@pytest.mark.parametrize(
    ("history", "threshold", "kinds"),
    [
        (TALK, 1000, ["message"]),
        (TALK, 10, ["compaction", "message"]),
        (LONG_TALK, 200_000, ["compaction", "message"]),
    ],
    ids=["under", "over", "full"],
)
def test_server_compacts_at_the_threshold_and_then_answers(small, history, threshold, kinds):
    rule = {"type": "compaction", "compact_threshold": threshold}
    body = {"input": [*history, NEXT], "context_management": [rule]}
    events = streamed(small, RESPONSES, body)
    done = [
        (e["output_index"], e["item"]["type"]) for e in events if e["type"] == "response.output_item.done"
    ]
    assert done == list(enumerate(kinds))
    response = whole(small, RESPONSES, body)
    assert text_in(response) == ("From the summary." if "compaction" in kinds else "From the history.")
    replayed = rendered(small, RESPONSES, {"input": [*body["input"], *response["output"], NEXT]})
    assert replayed == rendered(small, RESPONSES, {"input": [NEXT], "previous_response_id": response["id"]})


def test_empty_summary_fails_rather_than_lose_the_history(small):
    assert "no summary" in refusal(small, COMPACT, {"model": "any", "input": "Say nothing."}, 500)["message"]


@pytest.mark.parametrize("content", ["gAAAAAB", "mlx-fill.1.!", "mlx-fill.1.WzFd"])
def test_item_that_cannot_be_read_becomes_a_note_and_drops_nothing(small, content):
    prompt = rendered(
        small, RESPONSES, {"input": [*TALK, {"type": "compaction", "encrypted_content": content}]}
    )
    assert "deliberation" in prompt and "no longer available" in prompt


def test_truncation_drops_the_oldest_turns_at_a_cut_that_seldom_moves(small):
    loaded = {"type": "additional_tools", "tools": [WEATHER[RESPONSES]]}
    prompts = [
        rendered(small, RESPONSES, {"input": [*TALK, loaded, *LONG_TALK[:end]], "truncation": "auto"})
        for end in range(113, 121, 2)
    ]
    assert all(
        "Be brief." in p and "get_weather" in p and "Turn 0." not in p and "Turn 45." in p for p in prompts
    )
    assert len({prompt.partition("Turn ")[2][:3] for prompt in prompts}) <= 2
    too_long = {"input": "word " * 3000, "truncation": "auto"}
    assert refusal(small, RESPONSES, too_long)["code"] == "context_length_exceeded"
