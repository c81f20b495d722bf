"""What a chat template needs from its messages, found by rendering probes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
# Renders (messages, tools), and gives "" where the template raises.
Attempt = Callable[[Sequence[Json], Sequence[Json] | None], str]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thought", "tool_plan")


@dataclass(frozen=True, slots=True)
class Quirks:
    system: bool  # Shows a leading system message.
    late_system: bool  # Shows a later one, in place.
    repeats_roles: bool  # Takes two user or two assistant messages in a row.
    needs_user: bool  # The conversation must open with a user message.
    empty_replies: bool  # Takes an assistant message with nothing in it.
    lists_tools: bool
    dumps_schemas: bool  # Prints schemas as they are, without looking up each node's type.
    writes_calls: bool  # Shows past calls and their results.
    string_arguments: bool
    named_ids: bool  # Ids have the form functions.NAME:N.
    parallel_calls: bool
    content_with_calls: bool
    reasoning_key: str
    reasoning_with_content: bool  # Takes both on a message that has calls.
    user_after_result: bool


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

    as_mapping = attempt([user, _calls(1, False), result], tools)
    strings = "probe_value0" not in as_mapping or "'probe_value0'}" in as_mapping
    call = _calls(1, strings)
    loop = attempt([user, call, result], tools)
    history = loop.partition(user["content"])[2]
    both = attempt([user, _calls(2, strings), result, _result(1)], tools)
    # Reasoning may be shown only beside calls, or only on the final turn.
    reasoning_key = next(
        (
            key
            for key in _REASONING_KEYS
            for rest in ([call | {key: "probe_thought"}, result], [reply | {key: "probe_thought"}])
            if "probe_thought" in attempt([user, *rest], tools)
        ),
        _REASONING_KEYS[0],
    )
    spoken = call | {"content": "probe_aside"}
    listing = attempt([user], tools)
    return Quirks(
        system=shows(system, user, reply, again) and system["content"] in attempt([system, user], None),
        late_system=shows(user, reply, system, again) and shows(user, reply, again, system),
        repeats_roles=shows(user, again, reply, _say("assistant", 5), _say("user", 6)),
        needs_user=not shows(reply, user) or not attempt([system], tools),
        empty_replies=shows(user, reply | {"content": ""}, again),
        lists_tools="probe_tool" in listing,
        dumps_schemas=json.dumps(tools[0]["function"]["parameters"]) in listing,
        writes_calls="probe_value0" in loop and result["content"] in loop,
        string_arguments=strings,
        named_ids="functions.probe_tool:0" in history
        or "probe_tool" not in history.partition("probe_value0")[0],
        parallel_calls="probe_value1" in both,
        content_with_calls="probe_aside" in attempt([user, spoken, result], tools),
        reasoning_key=reasoning_key,
        reasoning_with_content=bool(attempt([user, spoken | {reasoning_key: "probe_thought"}], tools)),
        user_after_result=shows(user, call, result, again),
    )


def tool_loops() -> list[tuple[list[Json], list[Json]]]:
    """Messages with a call and its result, and their tools: with arguments as a mapping, then as a string."""
    return [([_say("user", 1), _calls(1, as_string), _result(0)], [_tool()]) for as_string in (False, True)]


def _say(role: str, number: int) -> Json:
    return {"role": role, "content": f"probe_text{number}"}


def _tool() -> Json:
    properties = {"probe_key": {"type": "string", "description": "A key."}}
    parameters = {"type": "object", "properties": properties, "required": ["probe_key"]}
    return {
        "type": "function",
        "function": {"name": "probe_tool", "description": "A tool.", "parameters": parameters},
    }


def _calls(count: int, as_string: bool) -> Json:
    calls = []
    for number in range(count):
        arguments = {"probe_key": f"probe_value{number}"}
        function = {"name": "probe_tool", "arguments": json.dumps(arguments) if as_string else arguments}
        calls.append({"id": f"probeid0{number}", "type": "function", "function": function})
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int) -> Json:
    content = f"probe_result{number}"
    return {"role": "tool", "tool_call_id": f"probeid0{number}", "name": "probe_tool", "content": content}
