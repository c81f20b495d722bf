"""What a chat template needs from its messages, found by rendering probes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_fill.parsers.sentinels import CONTENT, KEY, NAME, OTHER_VALUE, REASONING, VALUE

Json = dict[str, Any]
# Renders (messages, tools), and gives "" where the template raises.
Attempt = Callable[[Sequence[Json], Sequence[Json] | None], str]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thought", "tool_plan")


@dataclass(frozen=True, slots=True)
class Quirks:
    system: bool  # Shows a leading system message.
    late_system: bool  # Shows a later one, in place.
    repeats_roles: bool  # Takes two user or two assistant messages running.
    needs_user: bool  # The conversation must open with a user message.
    empty_replies: bool  # Takes an assistant message with nothing in it.
    lists_tools: bool
    dumps_schemas: bool  # Prints schemas as they are, without looking up each node's type.
    writes_calls: bool  # Shows past calls and their results.
    string_arguments: bool  # Wants a call's arguments as JSON text, and not as a mapping.
    named_ids: bool  # Ids have the form functions.NAME:N.
    parallel_calls: bool
    content_with_calls: bool  # Shows the content of a message that has calls.
    reasoning_key: str
    reasoning_with_content: bool  # Takes both on a message that has calls.
    user_after_result: bool  # Takes a user message straight after a tool's result.


def find_quirks(attempt: Attempt) -> Quirks:
    tools = [_tool()]

    def shows(*messages: Json) -> bool:
        """Whether every message's content appears, in order."""
        text, at = attempt(messages, tools), 0
        for message in messages:
            at = text.find(message["content"], at)
            if at < 0:
                return False
        return bool(text)

    system, user, reply = _say("system", 1), _say("user", 2), _say("assistant", 3)
    again, result = _say("user", 4), _result(0)

    as_mapping = attempt([user, _calls(1, as_string=False), result], tools)
    # A template that expects a string raises on a mapping, or prints it as Python does.
    strings = VALUE not in as_mapping or f"'{VALUE}'}}" in as_mapping
    call = _calls(1, strings)
    loop = attempt([user, call, result], tools)
    history = loop.partition(user["content"])[2]
    both = attempt([user, _calls(2, strings), result, _result(1)], tools)
    # Reasoning may be shown only beside calls, or only on the final turn.
    reasoning_key = next(
        (
            key
            for key in _REASONING_KEYS
            for rest in ([call | {key: REASONING}, result], [reply | {key: REASONING}])
            if REASONING in attempt([user, *rest], tools)
        ),
        _REASONING_KEYS[0],
    )
    spoken = call | {"content": _numbered(7)}
    listing = attempt([user], tools)
    return Quirks(
        system=shows(system, user, reply, again) and system["content"] in attempt([system, user], None),
        late_system=shows(user, reply, system, again) and shows(user, reply, again, system),
        repeats_roles=shows(user, again, reply, _say("assistant", 5), _say("user", 6)),
        needs_user=not shows(reply, user) or not attempt([system], tools),
        empty_replies=shows(user, reply | {"content": ""}, again),
        lists_tools=NAME in listing,
        dumps_schemas=json.dumps(tools[0]["function"]["parameters"]) in listing,
        writes_calls=VALUE in loop and result["content"] in loop,
        string_arguments=strings,
        named_ids=f"functions.{NAME}:0" in history or NAME not in history.partition(VALUE)[0],
        parallel_calls=OTHER_VALUE in both,
        content_with_calls=spoken["content"] in attempt([user, spoken, result], tools),
        reasoning_key=reasoning_key,
        reasoning_with_content=bool(attempt([user, spoken | {reasoning_key: REASONING}], tools)),
        user_after_result=shows(user, call, result, again),
    )


def tool_loops() -> list[tuple[list[Json], list[Json]]]:
    """Messages with a call and its result, and their tools: with arguments as a mapping, then as a string."""
    return [([_say("user", 1), _calls(1, as_string), _result(0)], [_tool()]) for as_string in (False, True)]


def _numbered(number: int) -> str:
    """Content by which one message can be told from the others."""
    return f"{CONTENT}{number}"


def _say(role: str, number: int) -> Json:
    return {"role": role, "content": _numbered(number)}


def _tool() -> Json:
    properties = {KEY: {"type": "string", "description": "A key."}}
    parameters = {"type": "object", "properties": properties, "required": [KEY]}
    return {
        "type": "function",
        "function": {"name": NAME, "description": "A tool.", "parameters": parameters},
    }


def _calls(count: int, as_string: bool) -> Json:
    calls = []
    for number in range(count):
        arguments = {KEY: (VALUE, OTHER_VALUE)[number]}
        function = {"name": NAME, "arguments": json.dumps(arguments) if as_string else arguments}
        calls.append({"id": f"probeid0{number}", "type": "function", "function": function})
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int) -> Json:
    content = _numbered(8 + number)
    return {"role": "tool", "tool_call_id": f"probeid0{number}", "name": NAME, "content": content}
