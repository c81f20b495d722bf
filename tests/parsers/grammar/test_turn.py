"""A format's grammar has every call that its template writes, and nothing that its parser misreads."""

import json
import random

import pytest

from mlx_fill.parsers import Parser
from mlx_fill.parsers.events import Section
from mlx_fill.parsers.tools import Tool
from mlx_fill.server.values.conversation import AnswerSchema, ToolChoice
from tests.parsers.grammar.support import SCHEMAS, Rig, assert_valid, rig
from tests.parsers.support import FORMATS, calls_of, schema_of, tool_calls
from tests.parsers.test_round_trip import OWN, PUBLIC, WORDS, value

REQUIRED = ToolChoice("required")


def in_any_order(chance, value):
    if isinstance(value, dict):
        return {key: in_any_order(chance, value[key]) for key in chance.sample(list(value), len(value))}
    return [in_any_order(chance, item) for item in value] if isinstance(value, list) else value


def assert_accepts_rendered_calls(rig, name, rounds):
    chance, tail = random.Random(name), rig.oracle.prompt[-100:]
    if Parser(rig.format, prompt_tail=tail).position.section is Section.REASONING:
        tail += rig.format.reasoning.close[0]
    # An EOS token ends any reply, and these two templates write some values in a way that is not well formed.
    words = [
        word
        for word in WORDS
        if word != "<|call|>" and not (name == "lfm-2.5" and word in ("\\", "\\n", "'"))
    ]
    scalars = [0, -7, 2.5, 1e-9, 10**20, True, False, *[None] * (name != "minimax-m3")]
    for _ in range(rounds):
        calls = [
            (
                tool,
                {
                    key: value(chance, words, scalars)
                    for key in ("name", "text", "z", "at")[: chance.randint(0, 4)]
                },
            )
            for tool in ("get_tide", "get_tide.all-2")[: chance.randint(1, 2)]
        ]
        tools = tuple(
            Tool(tool, parameters=schema_of(given) | {"required": list(given)[:2]}, strict=True)
            for tool, given in calls
        )
        calls = [(tool, in_any_order(chance, given)) for tool, given in calls]
        if not (reply := rig.oracle.reply(tool_calls(calls))) or "<|call|>" in reply:
            reply = rig.oracle.reply(tool_calls(calls := calls[:1]))
        run = rig.start(tail, tools=tools)
        assert run.accepts(reply + "<|im_end|>"), (run.text, reply)
        assert run.bound, reply
        assert json.dumps(calls_of(run.message), sort_keys=True) == json.dumps(calls, sort_keys=True), reply


@pytest.mark.parametrize("path", OWN + PUBLIC, ids=lambda path: path.stem)
def test_every_rendered_call_is_accepted_in_any_key_order(path):
    assert_accepts_rendered_calls(Rig(path), path.stem, rounds=8)


@pytest.mark.parametrize("path", OWN, ids=lambda path: path.stem)
def test_rendered_calls_are_accepted_where_no_marker_is_a_control_token(path):
    assert_accepts_rendered_calls(rig(path.stem, False), path.stem, rounds=4)


@pytest.mark.parametrize("path", OWN, ids=lambda path: path.stem)
def test_rendered_calls_are_accepted_by_a_derived_format(path):
    assert_accepts_rendered_calls(Rig(path, derived=True), path.stem, rounds=4)


@pytest.mark.parametrize("control", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_accepts_reads_back_as_valid_calls(name, control):
    tools = tuple(
        Tool(f"tool_{number}", parameters=schema, strict=True) for number, schema in enumerate(SCHEMAS)
    )
    for seed in range(12):
        run = rig(name, control).start(tools=tools, tool_choice=REQUIRED, effort="none").ramble(seed)
        assert run.ended and run.message.calls and not run.message.content, run.text
        for call in run.message.calls:
            assert_valid(call.arguments, SCHEMAS[int(call.name[-1])], run.text)


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_accepts_reads_back_as_a_valid_answer(name):
    for seed, schema in enumerate(SCHEMAS):
        run = rig(name).start(answer=AnswerSchema(schema, strict=True), effort="none").ramble(seed)
        assert run.ended, run.text
        assert_valid(run.message.content, schema, run.text)
