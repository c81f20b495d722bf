"""Stored responses and their items: fetched, deleted and referred to."""

import pytest
from openai import NotFoundError, OpenAI

from tests.server.api.support import RESPONSES, WEATHER, asking, call, refusal, rendered, streamed, whole

FULL_REPLY = f"<think>\nHm.\n</think>\nLooking.\n{call(city='Oslo')}"
BODY = asking(RESPONSES, FULL_REPLY, tools=[WEATHER[RESPONSES]])


@pytest.fixture
def sdk(http):
    return OpenAI(base_url=f"{http.base_url}/v1", api_key="none")


def followed_by(*items):
    return BODY | {"input": [*BODY["input"], *items]}


@pytest.mark.parametrize("kind", [{"type": "item_reference"}, {"type": None}, {}])
def test_references_render_as_their_items_do(http, kind):
    output = streamed(http, RESPONSES, BODY)[-1]["response"]["output"]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "Rain."}
    references = [kind | {"id": item["id"]} for item in output]
    expected = rendered(http, RESPONSES, followed_by(*output, result))
    assert rendered(http, RESPONSES, followed_by(*references, result)) == expected


def test_configuration_update_holds_for_the_responses_that_continue_it(http):
    answer = {"type": "json_schema", "description": "In Welsh.", "schema": {"const": 1}}
    update = {"type": "configuration_update", "text": {"format": answer}}
    first = whole(http, RESPONSES, followed_by(update) | {"max_output_tokens": 0})
    assert "In Welsh." in rendered(http, RESPONSES, {"input": "More.", "previous_response_id": first["id"]})


def test_response_is_fetched_as_it_was_sent(http):
    for response in (whole(http, RESPONSES, BODY), streamed(http, RESPONSES, BODY)[-1]["response"]):
        assert http.get(f"{RESPONSES}/{response['id']}").json() == response


def test_deleted_response_is_gone_with_its_items_and_the_conversation_goes_on(http, sdk):
    response = sdk.responses.create(**BODY)
    sdk.responses.delete(response.id)
    for act in (sdk.responses.retrieve, sdk.responses.delete):
        with pytest.raises(NotFoundError):
            act(response.id)
    error = refusal(http, RESPONSES, BODY | {"previous_response_id": response.id})
    assert error["code"] == "previous_response_not_found"
    prompt = rendered(http, RESPONSES, followed_by({"type": "item_reference", "id": response.output[1].id}))
    assert "no longer available" in prompt and "Looking." not in prompt


def test_nothing_is_kept_without_store(http):
    response = whole(http, RESPONSES, BODY | {"store": False})
    assert http.get(f"{RESPONSES}/{response['id']}").status_code == 404
    assert "Looking." not in rendered(http, RESPONSES, followed_by({"id": response["output"][1]["id"]}))


def test_references_cannot_multiply_into_more_than_a_body(http):
    (item,) = whole(http, RESPONSES, asking(RESPONSES, "=" * 1000))["output"]
    assert "text_bytes" in refusal(http, RESPONSES, {"input": [{"id": item["id"]}] * 19_000})["message"]


def test_input_tokens_are_counted_as_the_reply_counts_them(sdk):
    counted = sdk.responses.input_tokens.count(**BODY).input_tokens
    assert counted == sdk.responses.create(**BODY).usage.input_tokens
