"""Nothing that changes a result is silently ignored, in whichever server's words it comes."""

import json

import pytest

from mlx_fill.server.api.chat.request import ChatRequest
from mlx_fill.server.api.messages.request import MessagesRequest
from mlx_fill.server.api.responses.catalogue import Catalogue
from mlx_fill.server.api.responses.request import ResponsesRequest
from mlx_fill.server.api.shared import fields
from mlx_fill.server.prompt.builder import PromptBuilder
from mlx_fill.server.values.conversation import AnswerGrammar, AnswerSchema
from tests.server.api.support import (
    CHAT,
    CITY,
    DIALECTS,
    MESSAGES,
    RESPONSES,
    asking,
    refusal,
    rendered,
    whole,
)
from tests.support.cards import CHATML, make_card

# Its switch has a name that most clients do not use, and it has a level of its own.
SWITCHED = "{{ 'on' if thinking else 'off' }} {{ (reasoning_effort or 'high') + ' ' }}" + CHATML
LIMIT = {CHAT: "max_completion_tokens", RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}


def conversation(path, **sent):
    if path != RESPONSES:
        return (
            {CHAT: ChatRequest, MESSAGES: MessagesRequest}[path]
            .model_validate(asking(path, **sent))
            .conversation()
        )
    request = ResponsesRequest.model_validate(asking(path, **sent))
    return request.continuing(request.input, Catalogue(request.tools))


@pytest.fixture(scope="module")
def switched():
    card = make_card(SWITCHED)
    builder = PromptBuilder(card.template, card.vocabulary(), 1000)
    return lambda path, sent: builder.build(conversation(path, **sent)).text.split()[:2]


@pytest.mark.parametrize("path", DIALECTS)
def test_thinking_switch_is_taken_in_every_spelling(switched, path):
    for value, state in ((True, "on"), ("true", "on"), (False, "off"), ("false", "off"), ("False", "off")):
        for sent in (
            {"enable_thinking": value},
            {"think": value},
            {"thinking": value},
            {"reasoning": {"enabled": value}},
            {"chat_template_kwargs": {"enable_thinking": value}},
            {"chat_template_kwargs": {"thinking": value}},
        ):
            assert switched(path, sent)[0] == state, sent
    for level, expected in (("low", ["on", "low"]), ("none", ["off", "high"])):
        for sent in ({"reasoning_effort": level}, {"reasoning": {"effort": level}}, {"think": level}):
            assert switched(path, sent) == expected, sent


def test_switch_keeps_the_templates_own_level_and_outranks_a_level(switched):
    assert switched(CHAT, {"enable_thinking": True}) == ["on", "high"]
    assert switched(CHAT, {"thinking": {"type": "disabled"}, "reasoning_effort": "low"})[0] == "off"


@pytest.mark.parametrize("path", DIALECTS)
def test_thinking_budget_is_taken_in_every_spelling(path):
    for sent in (
        {"thinking_budget": 0},
        {"thinking_token_budget": 0},
        {"reasoning": {"max_tokens": 0}},
        {"thinking": {"type": "enabled", "budget_tokens": 0}},
    ):
        assert conversation(path, **sent).thinking_budget == 0


@pytest.mark.parametrize("path", DIALECTS)
def test_limit_of_minus_one_is_none_and_zero_only_warms_the_cache(http, path):
    assert "Hello." in json.dumps(whole(http, path, asking(path, **{LIMIT[path]: -1})))
    body = asking(path, f"Warm {path}.")
    assert "Warm" not in json.dumps(whole(http, path, body | {LIMIT[path]: 0}))
    assert whole(http, path, body | {LIMIT[path]: 1})["usage"]["fill_details"]["passes_by_width"].keys() == {
        "1"
    }
    assert conversation(path, **{LIMIT[path]: 0}).limits.max_tokens == 0


@pytest.mark.parametrize("path", DIALECTS)
def test_other_servers_constraints_reach_the_conversation(path):
    for sent in (
        {"guided_json": CITY},
        {"guided_json": json.dumps(CITY), "response_format": {"type": "json_object"}},
        {"json_schema": CITY},
        {"structured_outputs": {"json": CITY}},
        {"response_format": {"type": "json_object", "schema": CITY}},
    ):
        got = conversation(path, **sent)
        assert (got.answer, got.grammar) == (AnswerSchema(CITY, True, param=got.answer.param), None)
    for syntax, value, texts in (
        ("regex", "a+", ("a+",)),
        ("grammar", "g", ("g",)),
        ("choice", ["a", "b"], ("a", "b")),
    ):
        for param, sent in (
            (f"guided_{syntax}", {f"guided_{syntax}": value}),
            (f"structured_outputs.{syntax}", {"structured_outputs": {syntax: value}}),
        ):
            got = conversation(path, **sent)
            assert (got.answer, got.grammar) == (None, AnswerGrammar(syntax, texts, param))


def test_schema_in_another_servers_words_is_enforced(http):
    body = asking(
        CHAT, '{"v": "y"}', guided_json={"type": "object", "properties": {"v": {"const": "x"}}}, max_tokens=9
    )
    assert '"x"' in whole(http, CHAT, body)["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("sent", "param"),
    [
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern"),
        ({"bad_words": ["no"]}, "bad_words"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": CITY, "grammar": "g"}, "grammar"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        ({"enable_thinking": "perhaps"}, "enable_thinking"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, sent, param):
    assert refusal(http, CHAT, asking(CHAT, **sent))["param"] == param


def test_sampler_that_we_lack_is_logged_once_if_it_is_switched_on(caplog):
    fields._log_ignored.cache_clear()
    for _ in range(2):
        got = conversation(CHAT, mirostat=2, typical_p=1, repeat_penalty=1.5)
    assert (caplog.text.count("mirostat"), caplog.text.count("typical_p")) == (1, 0)
    assert got.sampling.repetition_penalty == 1.5


def test_schemas_description_reaches_the_model(http):
    described = {"type": "json_schema", "name": "a", "description": "In Welsh.", "schema": CITY}
    for path, sent in (
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": described}}),
        (RESPONSES, {"text": {"format": described}}),
        (MESSAGES, {"output_config": {"format": described}}),
    ):
        assert "In Welsh." in rendered(http, path, asking(path, **sent))


def test_speakers_are_named_and_an_assistant_only_when_it_changes(http):
    speakers = [
        ("user", "Ann"),
        ("assistant", "poet"),
        ("user", "Ann"),
        ("assistant", "poet"),
        ("assistant", "critic"),
    ]
    messages = [{"role": role, "name": name, "content": "Hi."} for role, name in speakers]
    lines = rendered(http, CHAT, {"messages": messages}).splitlines()
    assert [line.partition("Hi.")[0] for line in lines if "Hi." in line] == [
        "Ann: ",
        "poet: ",
        "Ann: ",
        "",
        "critic: ",
    ]
