"""Whatever a template writes reads back exactly: by its named format, and by a derived one."""

import json
import random

import pytest

from mlx_fill.parsers import Parser
from mlx_fill.parsers.detect import detect_format
from mlx_fill.parsers.events import Section
from mlx_fill.parsers.tools import Tool
from tests.parsers.support import (
    FORMATS,
    SHARED,
    TEMPLATES,
    calls_of,
    needs_shared,
    oracle_of,
    read,
    schema_of,
    tool_calls,
)

OWN = sorted(TEMPLATES.glob("*.jinja"))
PUBLIC = [pytest.param(path, marks=needs_shared) for path in sorted(SHARED.glob("templates/*.jinja"))]
PUBLIC = PUBLIC or [pytest.param(SHARED, marks=needs_shared)]
WORDS = [
    *(
        "",
        " ",
        "\n",
        "\n\n",
        "\t",
        "  x = 1",
        "0071",
        "false",
        "null",
        "None",
        "-4.5",
        "é潮🌊",
        "a, b",
        "\r\n",
    ),
    *(
        '"',
        "'",
        "it's",
        "\\",
        "\\n",
        "{",
        "}",
        "]",
        ")",
        '{"a": 1}',
        "[1]",
        "&",
        "&amp;",
        "&lt;",
        "<",
        "<b>",
        "```",
    ),
    *(
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "</parameter>.",
        "</arg_value>.",
        "</function>.",
        "</param>.",
    ),
    *("</invoke>.", "</cofl:value>.", "<|close|>argument<|sep|>.", "]]>.", "[TOOL_CALLS]", "<|call|>", ">>>"),
]


def text(chance, words):
    return "".join(chance.choices(words, k=chance.randint(0, 4)))


def value(chance, words, scalars, depth=0):
    kind = chance.choice("sssnld" if depth < 3 else "sn")
    if kind == "l":
        return [value(chance, words, scalars, depth + 1) for _ in range(chance.randint(0, 3))]
    if kind == "d":
        keys = chance.sample(["path", "name", "type", "item", "x_1", "old-text"][: 6 - (depth == 0)], 3)
        return {key: value(chance, words, scalars, depth + 1) for key in keys[: chance.randint(0, 3)]}
    return text(chance, words) if kind == "s" else chance.choice(scalars)


def assert_round_trips(path, format, rounds):
    oracle, chance = oracle_of(path), random.Random(path.stem)
    words, scalars = WORDS, [0, -7, 2.5, 1e-9, 10**20, True, False, None]
    # What these two templates cannot write is listed in docs/formats.md.
    if path.stem == "lfm-2.5":
        words = [word for word in words if "\\" not in word]
    if path.stem == "minimax-m3":
        scalars.remove(None)
    tail = oracle.prompt[-100:]
    if Parser(format, prompt_tail=tail).position.section is Section.REASONING:
        tail += format.reasoning.close[0]  # Some templates leave out of a past turn what their prompt opens.
    for _ in range(rounds):
        calls = [
            (
                name,
                {key: value(chance, words, scalars) for key in ("name", "text", "z")[: chance.randint(0, 3)]},
            )
            for name in ("get_tide", "files.save-2")[: chance.randint(1, 2)]
        ]
        if not (reply := oracle.reply(tool_calls(calls))):
            calls = calls[:1]
            reply = oracle.reply(tool_calls(calls))
        tools = [Tool(name, parameters=schema_of(arguments)) for name, arguments in calls]
        message = read(format, reply, tools, prompt_tail=tail)
        assert json.dumps(calls_of(message), sort_keys=True) == json.dumps(calls, sort_keys=True), reply
        assert (message.content, message.reasoning) == ("", "")


def test_every_format_has_a_template_of_its_own():
    assert {path.stem for path in OWN} == set(FORMATS)


@pytest.mark.parametrize("path", OWN, ids=lambda path: path.stem)
def test_a_formats_own_template_is_detected_as_that_format(path):
    detection = detect_format(oracle_of(path), list(FORMATS.values()))
    assert (detection.format.name, detection.reads_calls, detection.derived) == (path.stem, True, False)


@pytest.mark.parametrize("path", OWN + PUBLIC, ids=lambda path: path.stem)
def test_generated_arguments_read_back_exactly(path):
    assert_round_trips(path, detect_format(oracle_of(path), list(FORMATS.values())).format, rounds=25)


@pytest.mark.parametrize("path", OWN + PUBLIC, ids=lambda path: path.stem)
def test_generated_arguments_read_back_with_no_named_format_at_all(path):
    detection = detect_format(oracle_of(path), ())
    assert detection.derived
    assert_round_trips(path, detection.format, rounds=10)


@pytest.mark.parametrize("path", OWN + PUBLIC, ids=lambda path: path.stem)
def test_calls_read_back_with_the_templates_named_format_removed(path):
    name = detect_format(oracle_of(path), list(FORMATS.values())).format.name
    others = [format for format in FORMATS.values() if format.name != name]
    assert_round_trips(path, detect_format(oracle_of(path), others).format, rounds=5)
