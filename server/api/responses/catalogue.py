"""The Responses API's kinds of tool, each shown to the model as a plain function."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, cast

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mlx_fill.parsers.tools import Tool
from mlx_fill.server.api.http.limits import at_most, enforce
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.shared.content import joined
from mlx_fill.server.api.shared.fields import Body, Many, Only
from mlx_fill.server.api.shared.functions import BoundedSchema, ChoiceMode, ToolName, among
from mlx_fill.server.api.shared.toolbox import Toolbox
from mlx_fill.server.values.conversation import Message, ToolChoice

SERVED = ("function", "custom", "namespace")
SEARCH = "tool_search"  # A type of tool, and the name of the function that the model sees for it.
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
    parameters: BoundedSchema = Field(default_factory=dict)
    strict: bool = False
    format: InputFormat = InputFormat()
    defer_loading: bool = False

    def tool(self, namespace: str) -> Tool:
        name = SEARCH if self.type == SEARCH else flat_name(namespace, self.name)
        if self.type != "custom":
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
    execution: str = "server"  # Who runs a tool search.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type in SERVED and not self.name:
            raise ValueError("a tool needs a name")
        return self

    @property
    def served(self) -> bool:
        return self.type in SERVED or (self.type == SEARCH and self.execution == "client")

    def echo(self) -> Json:
        if self.type == SEARCH:
            return self.model_dump(include={"type", "execution", "description", "parameters"})
        if self.type != "namespace":
            return super().echo()
        return super().echo() | {"tools": [tool.echo() for tool in self.tools]}


def _count_members(tools: Any) -> Any:
    if isinstance(tools, list):
        groups = (tool.get("tools") if isinstance(tool, dict) else None for tool in tools)
        enforce("tools", sum(len(group) if isinstance(group, list) else 1 for group in groups))
    return tools


def _not_built_in(tool: ResponsesTool) -> ResponsesTool:
    if tool.type in BUILT_IN:
        raise ValueError(f"the built-in tool {tool.type!r} is not supported; declare it as a function")
    return tool


ToolList = Annotated[Many[ResponsesTool], at_most("tools"), BeforeValidator(_count_members)]
DeclaredTools = Annotated[
    Many[Annotated[ResponsesTool, AfterValidator(_not_built_in)]],
    at_most("tools"),
    BeforeValidator(_count_members),
]


@dataclass(frozen=True, slots=True)
class OfferedTool:
    """A tool as the model sees it, and as the client knows it."""

    tool: Tool
    declared: CallableTool
    namespace: str = ""
    deferred: bool = False


def _offers(declared: Iterable[ResponsesTool]) -> Iterator[OfferedTool]:
    for entry in declared:
        if entry.type == "namespace":
            for member in entry.tools:
                yield OfferedTool(
                    member.tool(entry.name), member, entry.name, entry.defer_loading or member.defer_loading
                )
        elif entry.served:
            yield OfferedTool(entry.tool(""), entry, deferred=entry.defer_loading)


class Catalogue:
    """Every tool that a request and its history declare, by the name that the model calls it."""

    def __init__(self, declared: Sequence[ResponsesTool]) -> None:
        offers = list(_offers(declared))
        self.offers = {offer.tool.name: offer for offer in offers}
        # A hosted search is left out, so nothing would ever load the tools that wait for it.
        stranded = any(tool.type == SEARCH and not tool.served for tool in declared)
        deferred = {offer.tool.name for offer in offers if offer.deferred and not stranded}
        self.toolbox = Toolbox((offer.tool for offer in offers), deferred)

    def define(self, declared: Iterable[ResponsesTool]) -> list[str]:
        offers = list(_offers(declared))
        self.offers |= {offer.tool.name: offer for offer in offers}
        return self.toolbox.define(offer.tool for offer in offers)


class ToolReference(Body):
    type: str = "function"
    name: str = ""
    namespace: str = ""

    def names(self, catalogue: Catalogue) -> list[str]:
        if self.type == "namespace":
            members = [name for name, offer in catalogue.offers.items() if offer.namespace == self.name]
            return members or [self.name]
        if self.type == SEARCH and SEARCH in catalogue.offers:
            return [SEARCH]
        return [flat_name(self.namespace, self.name)] if self.type in SERVED else []


class ToolEntry(Body):
    definition: ResponsesTool | None = None
    reference: ToolReference = ToolReference()

    def names(self, catalogue: Catalogue) -> list[str]:
        return catalogue.define([self.definition]) if self.definition else self.reference.names(catalogue)


class ToolUpdate(Body):
    """What a `configuration_update` item does to the tools."""

    add: Annotated[Many[ToolEntry], at_most("tools")] = ()
    remove: Annotated[Many[ToolReference], at_most("tools")] = ()
    replace: Annotated[Many[ToolEntry], at_most("tools")] = ()

    def messages(self, catalogue: Catalogue) -> Iterator[Message]:
        added = dict.fromkeys(name for entry in (*self.add, *self.replace) for name in entry.names(catalogue))
        removed = [name for reference in self.remove for name in reference.names(catalogue)]
        if self.replace:
            removed += (name for name in catalogue.toolbox.offered if name not in added)
        return catalogue.toolbox.change(added, removed)


class ResponsesToolChoice(ToolReference):
    type: Annotated[str, Only(("auto", "none", "required", "function", "custom", "allowed_tools"))] = (
        "function"
    )
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Many[ToolReference], at_most("tools")] = ()

    def choice(self, catalogue: Catalogue, parallel: bool) -> ToolChoice:
        if self.type == "allowed_tools":
            return among(self.mode, (name for tool in self.tools for name in tool.names(catalogue)), parallel)
        if self.type in SERVED:
            return among("required", self.names(catalogue), parallel=False)
        return ToolChoice(cast(ChoiceMode, self.type), parallel=parallel)

    def echo(self) -> Json | str:
        if self.type == "allowed_tools":
            tools = [{"type": tool.type, "name": tool.name} for tool in self.tools]
            return {"type": self.type, "mode": self.mode, "tools": tools}
        return {"type": self.type, "name": self.name} if self.type in SERVED else self.type
