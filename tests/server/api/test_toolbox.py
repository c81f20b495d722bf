"""Deferred tools enter the prompt where they are loaded."""

import pytest

from mlx_fill.server.api.messages.request import MessagesRequest
from mlx_fill.server.prompt.builder import PromptBuilder
from tests.server.api.support import (
    CITY,
    MESSAGES,
    RESPONSES,
    WEATHER,
    asking,
    call,
    order,
    refusal,
    rendered,
    streamed,
    whole,
)
from tests.support.cards import markers_in, own_template, shared_templates, shared_text
from tests.support.tiny import tiny_card

HELD = {path: WEATHER[path] | {"defer_loading": True} for path in (MESSAGES, RESPONSES)}
SEARCH = {
    MESSAGES: {"name": "find", "input_schema": {"type": "object"}},
    RESPONSES: {
        "type": "tool_search",
        "execution": "client",
        "description": "Finds tools.",
        "parameters": CITY,
    },
}
BY_NAME = {"type": "tool_reference", "name": "get_weather"}
FUNCTION = {"type": "function", "name": "get_weather"}
FOUND = [{"type": "tool_reference", "tool_name": "get_weather"}]
SEARCHED = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": FOUND}]},
]
DEFINITION = {"type": "tool_definition", "definition": WEATHER[MESSAGES]}
OPENER = "<|im_start|>assistant\n"


def system(kind, tool):
    return {"role": "system", "content": [{"type": kind, "tool": tool}]}


def update(**tools):
    return {"type": "configuration_update", "tools": tools}


def extended(path, body, *entries):
    key = "input" if path == RESPONSES else "messages"
    return body | {key: [*body[key], *entries]}


def called(path, reply):
    return [item["name"] for item in reply["output" if path == RESPONSES else "content"] if "name" in item]


@pytest.mark.parametrize(
    ("path", "loading"),
    [
        (MESSAGES, SEARCHED),
        (MESSAGES, [system("tool_addition", BY_NAME)]),
        (MESSAGES, [system("tool_addition", DEFINITION)]),
        (RESPONSES, [{"type": "additional_tools", "role": "developer", "tools": [WEATHER[RESPONSES]]}]),
        (RESPONSES, [update(add=[{"reference": FUNCTION}])]),
        (
            RESPONSES,
            [
                {"type": "tool_search_call", "call_id": "a", "arguments": {}},
                {"type": "tool_search_output", "call_id": "a", "tools": [HELD[RESPONSES]]},
            ],
        ),
    ],
)
def test_loaded_tool_only_appends_to_the_prompt_and_can_be_called(http, path, loading):
    body = asking(path, call(city="Oslo"), tools=[SEARCH[path], HELD[path]])
    before = rendered(http, path, body)
    assert "get_weather" not in before
    assert before == rendered(http, path, body | {"tools": [SEARCH[path]]})
    body = extended(path, body, *loading)
    after = rendered(http, path, body)
    assert after.startswith(before.removesuffix(OPENER))
    assert '"name": "get_weather"' in after
    assert called(path, whole(http, path, body)) == ["get_weather"]


def check_only_appends(source):
    card = tiny_card(source, markers_in(source))
    builder = PromptBuilder(card.template, card.vocabulary(), 100_000)
    body = extended(MESSAGES, asking(MESSAGES, tools=[SEARCH[MESSAGES], HELD[MESSAGES]]), *SEARCHED)
    loaded, unknown = (
        builder.build(MessagesRequest.model_validate(body | {"tools": tools}).conversation())
        for tools in (body["tools"], body["tools"][:1])
    )
    assert loaded.text.partition("get_weather")[0] == unknown.text.partition("get_weather")[0]
    assert "city" in loaded.text and "city" not in unknown.text
    assert loaded.key != unknown.key


@pytest.mark.parametrize("name", shared_templates())
def test_loading_leaves_the_opening_alone_under_a_real_template(name):
    check_only_appends(shared_text(f"templates/{name}.jinja"))


def test_loading_leaves_the_opening_alone_under_a_template_that_lists_tools():
    check_only_appends(own_template("qwen_xml"))


def test_tool_is_written_out_once(http):
    body = asking(MESSAGES, tools=[SEARCH[MESSAGES], HELD[MESSAGES]])
    assert rendered(http, MESSAGES, extended(MESSAGES, body, *SEARCHED * 2)).count('"required"') == 1


def test_first_tool_of_a_conversation_comes_with_the_form_of_a_call(http):
    body = asking(MESSAGES, call(city="Oslo"))
    loaded = extended(MESSAGES, body, system("tool_addition", DEFINITION))
    added = rendered(http, MESSAGES, loaded).removeprefix(rendered(http, MESSAGES, body).removesuffix(OPENER))
    assert added.startswith("<|im_start|>system\nYou can now call") and "<tool_call>" in added
    assert called(MESSAGES, whole(http, MESSAGES, loaded)) == ["get_weather"]


def test_tools_added_before_anyone_speaks_open_the_prompt(http):
    body = asking(RESPONSES)
    added = body | {"input": [{"type": "additional_tools", "tools": [WEATHER[RESPONSES]]}, *body["input"]]}
    assert rendered(http, RESPONSES, added) == rendered(
        http, RESPONSES, body | {"tools": [WEATHER[RESPONSES]]}
    )


@pytest.mark.parametrize(
    ("path", "search"),
    [
        (MESSAGES, {"type": "tool_search_tool_regex_20251119", "name": "s"}),
        (RESPONSES, {"type": "tool_search"}),
    ],
)
def test_tools_that_wait_for_a_hosted_search_open_the_prompt(http, path, search):
    prompts = {rendered(http, path, asking(path, tools=t)) for t in ([search, HELD[path]], [WEATHER[path]])}
    assert len(prompts) == 1


def test_choosing_a_deferred_tool_loads_it(http):
    choice = {"type": "tool", "name": "get_weather"}
    body = asking(MESSAGES, call(city="Oslo"), tools=[SEARCH[MESSAGES], HELD[MESSAGES]], tool_choice=choice)
    assert called(MESSAGES, whole(http, MESSAGES, body)) == ["get_weather"]


@pytest.mark.parametrize(
    ("path", "removal", "choice"),
    [
        (MESSAGES, system("tool_removal", BY_NAME), {"type": "tool", "name": "get_weather"}),
        (RESPONSES, update(remove=[FUNCTION]), FUNCTION),
        (RESPONSES, update(replace=[{"definition": {"name": "other"}}]), FUNCTION),
    ],
)
def test_withdrawn_tool_stays_in_the_prompt_and_cannot_be_called(http, path, removal, choice):
    body = asking(path, call(city="Oslo"), tools=[WEATHER[path]], max_tokens=30)
    after = extended(path, body, removal)
    assert rendered(http, path, after).startswith(rendered(http, path, body).removesuffix(OPENER))
    assert "get_weather" not in called(path, whole(http, path, after))
    assert "not among the tools" in refusal(http, path, after | {"tool_choice": choice})["message"]


def test_client_runs_a_tool_search_and_the_model_calls_what_it_found(http):
    body = asking(RESPONSES, call("tool_search", city="any"), tools=[SEARCH[RESPONSES]])
    first = streamed(http, RESPONSES, body)[-1]["response"]
    (search,) = first["output"]
    assert (search["type"], search["execution"], search["arguments"]) == (
        "tool_search_call",
        "client",
        {"city": "any"},
    )
    found = {"type": "namespace", "name": "sky", "tools": [HELD[RESPONSES]]}
    result = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [found]}
    question = {"role": "user", "content": order(call("sky__get_weather", city="Oslo"))}
    second = whole(http, RESPONSES, body | {"input": [result, question], "previous_response_id": first["id"]})
    assert [(item["namespace"], item["name"]) for item in second["output"]] == [("sky", "get_weather")]
