"""Tools, calls and answer schemas, as every dialect declares them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import to_json

from mlx_fill.parsers.tools import Tool
from mlx_fill.server.api.body import parse_json
from mlx_fill.server.api.fields import Body
from mlx_fill.server.api.limits import at_most, enforce
from mlx_fill.server.api.wire import Json, dumps
from mlx_fill.server.prompt.conversation import AnswerSchema, RequestError, ToolChoice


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


Mode = Literal["auto", "none", "required"]
Schema = Annotated[Json, AfterValidator(_within_size)]
Arguments = Annotated[Json, BeforeValidator(_as_object, json_schema_input_type=str | Json)]
# Formats write a name between quotes or inside a tag, without escapes.
ToolName = Annotated[str, Field(pattern=r"""^[^\x00-\x20"<>\\]+$"""), at_most("tool_name_characters")]


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: Schema = Field(default_factory=dict)
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class AnswerFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    schema_: Schema | None = Field(None, alias="schema")
    strict: bool = False

    def answer(self) -> AnswerSchema | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return AnswerSchema({"type": "object"})
        if self.schema_ is None:
            raise RequestError("A format of type json_schema needs a schema.", "response_format")
        return AnswerSchema(self.schema_, self.strict)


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


def choose(tools: Sequence[Tool], mode: Mode, names: Sequence[str] | None, parallel: bool) -> ToolChoice:
    """`names` of None allows every tool, and an empty list none."""
    declared = {tool.name for tool in tools}
    for name in names or ():
        if name not in declared:
            raise RequestError(
                f"tool_choice names {name!r:.300}, which is not among the tools.", "tool_choice"
            )
    if mode == "required" and not (declared if names is None else names):
        raise RequestError("tool_choice demands a call, but no tool can be called.", "tool_choice")
    if names is not None and not names:
        return ToolChoice("none")
    return ToolChoice(mode, tuple(dict.fromkeys(names or ())), parallel)
