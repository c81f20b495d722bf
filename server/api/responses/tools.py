"""The Responses API's kinds of tool, each shown to the model as a plain function."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, Field, model_validator

from mlx_fill.parsers.tools import Tool
from mlx_fill.server.api.fields import Body, Many, Only, joined
from mlx_fill.server.api.limits import at_most, enforce
from mlx_fill.server.api.tools import Mode, Schema, ToolName, choose
from mlx_fill.server.api.wire import Json
from mlx_fill.server.prompt.conversation import ToolChoice

SERVED = ("function", "custom", "namespace")
# The client runs these and waits for their own kinds of call, so leaving them out would strand it.
BUILT_IN = ("shell", "local_shell", "apply_patch", "computer", "computer_use_preview")


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class InputFormat(Body):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CallableTool(Body):
    type: Annotated[str, Only(("function", "custom"))] = "function"
    name: ToolName
    description: str = ""
    parameters: Schema = Field(default_factory=dict)
    strict: bool = False
    format: InputFormat = InputFormat()

    def tool(self, namespace: str) -> Tool:
        name = flat_name(namespace, self.name)
        if self.type == "function":
            return Tool(name, self.description, self.parameters, self.strict)
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        grammar = self.format.definition and f"The input follows this {self.format.syntax} grammar:"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Tool(name, joined((self.description, grammar, self.format.definition)), parameters)

    def echo(self) -> Json:
        echoed: Json = {"type": self.type, "name": self.name, "description": self.description}
        if self.type == "function":
            return echoed | {"parameters": self.parameters, "strict": self.strict}
        if self.format.definition:
            return echoed | {"format": {"type": "grammar", **self.format.model_dump()}}
        return echoed


class ResponsesTool(CallableTool):
    """Any type that is neither served nor built in runs on OpenAI's machines, and is left out."""

    type: str = "function"
    name: ToolName = ""
    tools: Annotated[Many[CallableTool], at_most("tools")] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type in BUILT_IN:
            raise ValueError(f"the built-in tool {self.type!r} is not supported; declare it as a function")
        if self.type in SERVED and not self.name:
            raise ValueError("a tool needs a name")
        return self

    def echo(self) -> Json:
        if self.type != "namespace":
            return super().echo()
        return super().echo() | {"tools": [tool.echo() for tool in self.tools]}


def _count_members(tools: Any) -> Any:
    if isinstance(tools, list):
        groups = (tool.get("tools") if isinstance(tool, dict) else None for tool in tools)
        enforce("tools", sum(len(group) if isinstance(group, list) else 1 for group in groups))
    return tools


DeclaredTools = Annotated[Many[ResponsesTool], at_most("tools"), BeforeValidator(_count_members)]


@dataclass(frozen=True, slots=True)
class Offer:
    """A tool as the model sees it, and as the client knows it."""

    tool: Tool
    name: str
    namespace: str = ""
    custom: bool = False


def offers(declared: Iterable[ResponsesTool]) -> Iterator[Offer]:
    for entry in declared:
        if entry.type == "namespace":
            for member in entry.tools:
                yield Offer(member.tool(entry.name), member.name, entry.name, member.type == "custom")
        elif entry.type in SERVED:
            yield Offer(entry.tool(""), entry.name, custom=entry.type == "custom")


class ToolReference(Body):
    type: str = "function"
    name: str = ""
    namespace: str = ""

    def names(self, offered: Iterable[Offer]) -> list[str]:
        if self.type == "namespace":
            return [offer.tool.name for offer in offered if offer.namespace == self.name] or [self.name]
        return [flat_name(self.namespace, self.name)] if self.type in SERVED else []


class ResponsesToolChoice(ToolReference):
    type: Annotated[str, Only(("auto", "none", "required", "function", "custom", "allowed_tools"))] = (
        "function"
    )
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Many[ToolReference], at_most("tools")] = ()

    def choice(self, offered: list[Offer], parallel: bool) -> ToolChoice:
        tools = [offer.tool for offer in offered]
        if self.type == "allowed_tools":
            return choose(
                tools, self.mode, [name for tool in self.tools for name in tool.names(offered)], parallel
            )
        if self.type in SERVED:
            return choose(tools, "required", self.names(offered), parallel=False)
        return choose(tools, cast(Mode, self.type), None, parallel)

    def echo(self) -> Json | str:
        if self.type == "allowed_tools":
            tools = [{"type": tool.type, "name": tool.name} for tool in self.tools]
            return {"type": self.type, "mode": self.mode, "tools": tools}
        return {"type": self.type, "name": self.name} if self.type in SERVED else self.type
