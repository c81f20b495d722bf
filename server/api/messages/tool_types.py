"""Anthropic's kinds of tool."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from mlx_fill.parsers.tools import Tool
from mlx_fill.server.api.shared.fields import Body
from mlx_fill.server.api.shared.functions import BoundedSchema, ToolName
from mlx_fill.server.api.shared.toolbox import Toolbox
from mlx_fill.server.values.conversation import ToolChoice

# The client runs these and waits for calls that only Claude knows how to write.
BUILT_IN = ("bash_", "text_editor_", "computer_", "browser_", "memory_")


class MessagesTool(Body):
    """Any type that is neither `custom` nor built in runs on Anthropic's machines, and is left out."""

    type: str = "custom"
    name: ToolName = ""
    description: str = ""
    input_schema: BoundedSchema = Field(default_factory=dict)
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "function":
            raise ValueError("this is OpenAI's form of a tool; here one has a name and an input_schema")
        if self.type == "custom" and not self.name:
            raise ValueError("a tool needs a name")
        return self


def _not_built_in(tool: MessagesTool) -> MessagesTool:
    if tool.type.startswith(BUILT_IN):
        raise ValueError(f"the built-in tool {tool.type!r:.80} is not supported; declare it with a schema")
    return tool


DeclaredTool = Annotated[MessagesTool, AfterValidator(_not_built_in)]


def _served(tools: Sequence[MessagesTool]) -> list[Tool]:
    return [Tool(t.name, t.description, t.input_schema, t.strict) for t in tools if t.type == "custom"]


def toolbox_of(declared: Sequence[MessagesTool]) -> Toolbox:
    # A hosted search is left out, so nothing would ever load the tools that wait for it.
    stranded = any(tool.type.startswith("tool_search_tool") for tool in declared)
    return Toolbox(_served(declared), {tool.name for tool in declared if tool.defer_loading and not stranded})


class ChangedTool(Body):
    """The tool that a `tool_addition` or `tool_removal` block is about."""

    type: str = "tool_reference"
    name: str = ""
    definition: MessagesTool | None = None

    def names(self, toolbox: Toolbox) -> list[str]:
        if self.definition:
            return toolbox.define(_served([self.definition]))
        return [self.name] if self.type == "tool_reference" else []


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False)
        mode = "required" if self.type == "any" else self.type
        return ToolChoice(mode, parallel=not self.disable_parallel_tool_use)
