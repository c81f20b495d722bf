"""Tools and calls, as every dialect declares them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import to_json

from mlx_fill.parsers.tools import Tool
from mlx_fill.server.api.http.body import parse_json
from mlx_fill.server.api.http.limits import at_most, enforce
from mlx_fill.server.api.http.wire import Json, dumps
from mlx_fill.server.api.shared.fields import Body, Spelled
from mlx_fill.server.values.conversation import RequestError, ToolChoice

NOTHING_TO_CALL = "tool_choice demands a call, but no tool can be called."


def _within_size(schema: Json) -> Json:
    enforce("schema_bytes", len(to_json(schema)))
    return schema


def _as_object(arguments: Any) -> Any:
    """A broken call in the history is shown as it was: refusing it would fail every later turn."""
    if isinstance(arguments, dict):
        return arguments
    text = arguments if isinstance(arguments, str) else dumps(arguments)
    if text.strip() in ("", "null"):
        return {}
    with suppress(ValueError):
        if isinstance(value := parse_json(text.encode()), dict):
            return value
    return {"arguments": text}


def mode_as_object(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


ChoiceMode = Literal["auto", "none", "required"]
BoundedSchema = Annotated[Json, AfterValidator(_within_size)]
Arguments = Annotated[Json, BeforeValidator(_as_object, json_schema_input_type=str | Json)]
# Formats write a name between quotes or inside a tag, without escapes.
_NAME_RULE = "must be a name with no space, control character, double quote, angle bracket or backslash"
ToolName = Annotated[str, Spelled(r"""^[^\x00-\x20"<>\\]+$""", _NAME_RULE), at_most("tool_name_characters")]


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: BoundedSchema = Field(default_factory=dict)
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def distinct(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    declared = tuple(tools)
    try:
        enforce("tools", len(declared))
    except ValueError as error:
        raise RequestError(f"tools: {error}", "tools") from None
    for name, count in Counter(tool.name for tool in declared).items():
        if count > 1:
            raise RequestError(f"tools: {count} tools are named {name!r}.", "tools")
    return declared


def among(mode: ChoiceMode, names: Iterable[str], parallel: bool) -> ToolChoice:
    """A choice that allows these tools and no others."""
    allowed = tuple(dict.fromkeys(names))
    if mode == "required" and not allowed:
        raise RequestError(NOTHING_TO_CALL, "tool_choice")
    return ToolChoice(mode, allowed, parallel) if allowed else ToolChoice("none")


def choose(tools: Sequence[Tool], wanted: ToolChoice) -> ToolChoice:
    """The choice, once it is known that these tools can meet it."""
    declared = {tool.name for tool in tools}
    for name in wanted.names:
        if name not in declared:
            raise RequestError(
                f"tool_choice names {name!r:.300}, which is not among the tools.", "tool_choice"
            )
    if wanted.mode == "required" and not declared:
        raise RequestError(NOTHING_TO_CALL, "tool_choice")
    return wanted
