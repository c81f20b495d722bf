"""What the parsers' tests, the fuzzer and the benchmark share."""

import json
import random
from functools import cache
from pathlib import Path

import pytest

from mlx_fill.configs.format import known_formats
from mlx_fill.parsers import Parser
from mlx_fill.parsers.events import ArgumentsDelta, CallEnd, CallStart
from mlx_fill.parsers.message import collect
from mlx_fill.parsers.schema import type_of
from mlx_fill.parsers.tools import Tool, ToolCall
from mlx_fill.server.prompt.template.chat_template import ChatTemplate

FORMATS = {format.name: format for format in known_formats()}
TEMPLATES = Path(__file__).with_name("templates")
SHARED = Path(__file__).parents[3] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")

STRING = {"type": "string"}
TOOLS = (
    Tool("tide", parameters={"properties": {"port": STRING, "days": {"type": "integer"}}}),
    Tool("save", parameters={"properties": {"path": STRING, "text": STRING}}),
    Tool("clock"),
)


@cache
def oracle_of(path):
    return ChatTemplate(path.read_text(encoding="utf-8")).oracle()


def written(name, *calls, **parts):
    """What the format's own template writes for (tool, arguments) pairs, less its end-of-turn token."""
    oracle = oracle_of(TEMPLATES / f"{name}.jinja")
    return oracle.reply(tool_calls(calls), **parts).removesuffix("<|im_end|>\n")


def tool_calls(calls):
    return [ToolCall(f"call0000{number}", *call) for number, call in enumerate(calls)]


def random_split(text, seed):
    chance = random.Random(seed)
    cuts = sorted(chance.sample(range(len(text) + 1), len(text) // 4))
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def stream(format, pieces, tools=TOOLS, truncated=False, **options):
    """Feed the pieces, of which those in `special` are control tokens, and check the events' order."""
    parser = Parser(FORMATS.get(format, format) if isinstance(format, str) else format, tools, **options)
    special = options.get("special", ())
    events = [event for piece in pieces for event in parser.feed(piece, piece in special)]
    events += parser.finish(truncated)
    started, arguments = 0, None
    for event in events:
        if isinstance(event, CallStart):
            assert arguments is None and event.index == started
            started, arguments = started + 1, []
        elif isinstance(event, ArgumentsDelta | CallEnd):
            assert arguments is not None and event.index == started - 1
            if isinstance(event, ArgumentsDelta):
                arguments.append(event.text)
                continue
            if event.complete:
                assert isinstance(json.loads("".join(arguments), parse_constant=pytest.fail), dict)
            arguments = None
    assert arguments is None
    return events


def read(format, text, tools=TOOLS, **options):
    """The message, which must be the same whole, by character and at random splits."""
    whole = collect(stream(format, [text], tools, **options))
    for pieces in (text, random_split(text, 1)):
        assert collect(stream(format, pieces, tools, **options)) == whole
    return whole


def calls_of(message):
    return [(call.name, json.loads(call.arguments)) for call in message.calls]


def schema_of(value):
    schema = {"type": type_of(value)}
    if isinstance(value, dict):
        schema["properties"] = {key: schema_of(inner) for key, inner in value.items()}
    elif isinstance(value, list):
        schema["prefixItems"] = [schema_of(inner) for inner in value]
    return schema
