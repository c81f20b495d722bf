"""The Responses API's input items, read as messages."""

from collections.abc import Iterator
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field, model_validator

from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.api.http.limits import at_most
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.responses.catalogue import SEARCH, Catalogue, ToolList, ToolUpdate, flat_name
from mlx_fill.server.api.shared.answers import AnswerFormat
from mlx_fill.server.api.shared.content import (
    TEXT_KEYS,
    Content,
    Role,
    attachments_of,
    read_as_part,
    spoken,
    text_of,
)
from mlx_fill.server.api.shared.fields import Body, Many
from mlx_fill.server.api.shared.functions import Arguments
from mlx_fill.server.api.shared.templated import ReasoningOptions
from mlx_fill.server.values.conversation import Message, RequestError

CALLS = ("function_call", "custom_tool_call", "tool_search_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
KNOWN = (
    *("message", "reasoning", *CALLS, *RESULTS, "tool_search_output", "additional_tools"),
    *("item_reference", "compaction", "compaction_trigger", "configuration_update"),
)
# Of a built-in tool's call, every other field is an argument.
NOT_ARGUMENTS = {"type", "id", "call_id", "status", "name", "execution", "fingerprint", *TEXT_KEYS}


class TextOptions(Body):
    format: AnswerFormat | None = None


class Configuration(Body):
    """What a `configuration_update` item sets."""

    tools: ToolUpdate = ToolUpdate()
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()


class InputItem(Body):
    """An item of a type outside `KNOWN` is read as a call, a result or text, whichever it resembles."""

    type: str = "message"
    id: str = ""  # Of the item that an `item_reference` stands for.
    role: Role | None = None
    content: Content = ()
    summary: Content = ()
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Arguments = Field(default_factory=dict)
    input: str = ""
    output: Content = ()
    tools: ToolList = ()
    encrypted_content: str = ""
    configuration: Configuration = Configuration()

    @model_validator(mode="before")
    @classmethod
    def _read_any_type(cls, item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
        if kind == "configuration_update":
            # Its keys mean other things in other items. A stored one is nested already.
            return {"type": kind, "configuration": item.get("configuration", item)}
        if kind not in KNOWN:
            return _in_known_terms(str(kind), item)
        return item | {"type": kind, "id": item.get("id") if kind == "item_reference" else None}

    def messages(self, catalogue: Catalogue) -> Iterator[Message]:
        toolbox = catalogue.toolbox
        if self.type == "message":
            if self.role is None:
                raise RequestError("input: a message needs a role.", "input")
            yield spoken(self.role, self.content, name=self.name)
        elif self.type == "reasoning" and (text := text_of(self.content or self.summary)):
            yield Message(
                "assistant", reasoning=text, attachments=attachments_of(self.content or self.summary)
            )
        elif self.type in CALLS:
            name = SEARCH if self.type == "tool_search_call" else flat_name(self.namespace, self.name)
            arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments
            yield Message("assistant", calls=(ToolCall(self.call_id, name, arguments),))
        elif self.type == "tool_search_output":
            found = catalogue.define(self.tools)
            text = "\n".join(found) or "No tools were found."
            yield Message("tool", text, call_id=self.call_id, loads=toolbox.load(found))
        elif self.type == "additional_tools":
            yield from toolbox.change(add=catalogue.define(self.tools))
        elif self.type == "configuration_update":
            yield from self.configuration.tools.messages(catalogue)
        if self.type in RESULTS or (self.type in CALLS and self.output):
            yield spoken("tool", self.output, call_id=self.call_id)


def _in_known_terms(kind: str, item: Json) -> Json:
    """A history that began on a hosted model holds the calls and results of its built-in tools."""
    call_id = str(item.get("call_id") or item.get("id") or "")
    # A `file_search_call` is not a file.
    part = read_as_part(item | {"type": "image" if kind == "image_generation_call" else None})
    if kind.endswith("_output"):
        return {"type": "function_call_output", "call_id": call_id, "output": part}
    # A hosted call has its result inside it. Where that was not kept, there is nothing to show.
    if "call_id" in item or (kind.endswith("_call") and part["text"]):
        arguments = {key: value for key, value in item.items() if key not in NOT_ARGUMENTS and value}
        return {
            "type": "function_call",
            "call_id": call_id,
            "name": str(item.get("name") or kind.removesuffix("_call")),
            "arguments": item.get("arguments", arguments),
            "output": part if part["text"] else None,
        }
    if kind.endswith("_call") or not (part := read_as_part(item))["text"]:
        return {"type": kind}
    role = item.get("role")
    return {"role": role if role in get_args(Role) else "user", "content": part}


def _as_items(value: Any) -> Any:
    if not isinstance(value, str | list | tuple):
        raise ValueError("must be a string or an array of items")
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


InputItems = Annotated[
    Many[InputItem],
    at_most("messages"),
    BeforeValidator(_as_items, json_schema_input_type=str | list[InputItem]),
]
