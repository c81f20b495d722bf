"""Tools, calls and results as message text, for templates that have none. In Hermes form by default."""

import json
from collections.abc import Sequence
from itertools import groupby

from mlx_fill.configs.format import Calls
from mlx_fill.parsers.detect.spelling import spell_calls
from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.prompt.template.quirks import Json
from mlx_fill.server.values.conversation import Message, extend_system

EXAMPLE = ToolCall("example", "function_name", {"key": "value"})
# A model that was not trained on this markup tends to repeat its call when it is not told what comes next.
_AFTER_RESULTS = "Now answer in plain words, or make another call if you need more."


def declare(messages: Sequence[Message], tools: Sequence[Json], example: str) -> list[Message]:
    """List the tools in the system message, with `example` to show how one is called."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return extend_system(
        messages,
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n\n"
        f"To call one, answer in exactly this form:\n{example}",
    )


def write_call(call: ToolCall) -> str:
    envelope = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    return f"<tool_call>\n{envelope}\n</tool_call>"


def with_calls_in_content(message: Json, form: Calls) -> Json:
    """A message, as a template takes it, with its calls written out in the model's own markup."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    if not functions:
        return message
    text = spell_calls(
        form, [ToolCall("", function["name"], function["arguments"]) for function in functions]
    )
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": message["content"] + text}


def as_text(messages: Sequence[Message]) -> list[Message]:
    plain = []
    for is_result, group in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            results = (f"<tool_response>\n{result.content}\n</tool_response>" for result in group)
            plain.append(Message("user", "\n".join([*results, _AFTER_RESULTS])))
            continue
        for message in group:
            parts = filter(None, [message.content, *map(write_call, message.calls)])
            plain.append(Message(message.role, "\n".join(parts), message.reasoning))
    return plain
