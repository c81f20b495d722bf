"""The calls that a template is asked to write, and the test of whether a format reads them back."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mlx_fill.configs.format import Format
from mlx_fill.parsers.message import ParsedMessage
from mlx_fill.parsers.oracle import Oracle
from mlx_fill.parsers.read.parser import parse
from mlx_fill.parsers.schema import type_of
from mlx_fill.parsers.sentinels import (
    CONTENT,
    KEY,
    NAME,
    OTHER_KEY,
    OTHER_NAME,
    OTHER_VALUE,
    REASONING,
    VALUE,
)
from mlx_fill.parsers.tools import Tool, ToolCall


def call(arguments: Mapping[str, Any], name: str = NAME) -> ToolCall:
    return ToolCall("call70001" if name == NAME else "call80002", name, arguments)


PAIR = {KEY: VALUE, OTHER_KEY: OTHER_VALUE}
_ESSENTIAL = ([call(PAIR)], [call({KEY: 7, OTHER_KEY: True})], [call({KEY: [VALUE], OTHER_KEY: {KEY: 2.5}})])
# A template may be unable to write some of these. The more that a format reads, the better it fits.
_DESIRABLE = (
    [call(PAIR), call(PAIR, OTHER_NAME)],
    [call({})],
    [call({KEY: "0071", OTHER_KEY: " two\nlines\n"})],
    [call({KEY: '<a> &lt; & "b"'})],
)
PERFECT = len(_DESIRABLE)


class Probes:
    """A template's renderings of sample replies: `plain` is an answer, `one` a call and `two` a pair."""

    def __init__(self, oracle: Oracle) -> None:
        self.oracle = oracle
        self.prompt = oracle.prompt[-200:]
        self.plain = oracle.reply(content=CONTENT) or ""
        self.thinking = oracle.reply(content=CONTENT, reasoning=REASONING) or ""
        self._replies = [(calls, oracle.reply(calls) or "") for calls in (*_ESSENTIAL, *_DESIRABLE)]
        self.one = self._replies[0][1]
        self.two = self._replies[len(_ESSENTIAL)][1]
        # Some templates keep reasoning only in a turn that makes a call.
        self.thinking_call = oracle.reply(_ESSENTIAL[0], reasoning=REASONING) or ""

    def score(self, format: Format) -> int | None:
        """How many of the harder calls a format reads back. None if it misreads a plain one."""
        results = (self._reads_calls(format, calls, reply) for calls, reply in self._replies)
        if not all(next(results) for _ in _ESSENTIAL):
            return None
        return sum(results)

    def reads_prose(self, format: Format) -> bool:
        if not any(m.content == CONTENT for m in self._readings(self.plain, format)):
            return False
        if REASONING in self.thinking:
            return ParsedMessage(CONTENT, REASONING) in self._readings(self.thinking, format)
        if REASONING in self.thinking_call:
            return any(m.reasoning == REASONING for m in self._readings(self.thinking_call, format))
        return True

    def _reads_calls(self, format: Format, calls: Sequence[ToolCall], reply: str) -> bool:
        if len(calls) > 1 and OTHER_NAME not in reply:
            return True  # The template writes one call to a turn.
        tools = [Tool(c.name, parameters=_schema_of(dict(c.arguments))) for c in calls]
        wanted = [(c.name, json.dumps(c.arguments)) for c in calls]
        return any(
            not (message.content or message.reasoning)
            and [(c.name, json.dumps(json.loads(c.arguments))) for c in message.calls] == wanted
            for message in self._readings(reply, format, tools)
        )

    def _readings(self, reply: str, format: Format, tools: Sequence[Tool] = ()) -> list[ParsedMessage]:
        """A past turn need not open as the prompt does, so the reply may or may not follow on from it."""
        tools = tools or [Tool(NAME)]
        closed = "".join(format.reasoning.close[:1])
        tails = dict.fromkeys([self.prompt, "", self.prompt.rstrip().removesuffix(closed)])
        return [parse(reply, format, tools, prompt_tail=tail) for tail in tails]


def _schema_of(value: Any) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": type_of(value)}
    if isinstance(value, dict):
        schema["properties"] = {key: _schema_of(inner) for key, inner in value.items()}
    elif isinstance(value, list):
        schema["items"] = _schema_of(value[0])
    return schema
