"""Anthropic's turns and their blocks, read as messages."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.api.http.limits import at_most
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.messages.tool_types import ChangedTool
from mlx_fill.server.api.shared.content import (
    Part,
    as_parts,
    as_summary,
    attachments_of,
    joined,
    read_as_part,
    spoken,
)
from mlx_fill.server.api.shared.fields import Body, Many
from mlx_fill.server.api.shared.functions import Arguments
from mlx_fill.server.api.shared.templated import Effort
from mlx_fill.server.api.shared.toolbox import Toolbox
from mlx_fill.server.values.conversation import Message

TOOL_CHANGES = ("tool_addition", "tool_removal")


class ResultBlock(Part):
    known: ClassVar = (*Part.known, "tool_reference")

    tool_name: str = ""


class ToolChange(Body):
    type: str = ""
    tool: ChangedTool = ChangedTool()

    def messages(self, toolbox: Toolbox) -> Iterator[Message]:
        if self.type == "tool_removal":
            return toolbox.change(remove=self.tool.names(toolbox))
        return toolbox.change(add=self.tool.names(toolbox))


class ContentBlock(Part, ToolChange):
    known: ClassVar = (*Part.known, "thinking", "tool_use", "tool_result", "compaction", *TOOL_CHANGES)

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Arguments = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Annotated[
        Many[ResultBlock],
        at_most("parts"),
        BeforeValidator(as_parts, json_schema_input_type=str | list[ResultBlock]),
    ] = ()
    is_error: bool = False
    tool_changes: Annotated[Many[ToolChange], at_most("tools")] = ()

    @classmethod
    def in_known_terms(cls, part: Json) -> Json:
        """A history that began on a hosted model holds its tools' calls and results, each of its own type."""
        kind = str(part.get("type"))
        if kind.endswith("_tool_use"):
            names = {key: str(part.get(key) or kind) for key in ("id", "name")}
            return {"type": "tool_use", "input": part.get("input"), **names}
        if kind.endswith("_tool_result"):
            return {
                "type": "tool_result",
                "tool_use_id": str(part.get("tool_use_id")),
                "content": _references(part.get("content")) or read_as_part(part),
                "is_error": part.get("is_error") is True,
            }
        if kind == "tool_reference":
            return {"type": "tool_addition", "tool": {"name": str(part.get("tool_name"))}}
        return super().in_known_terms(part)

    @property
    def stands_alone(self) -> bool:
        """Whether it is a message of its own, whoever's turn it is in."""
        return self.type in ("tool_result", "compaction", *TOOL_CHANGES)

    def messages(self, toolbox: Toolbox) -> Iterator[Message]:
        text = joined(block.text or block.tool_name for block in self.content)
        attachments = attachments_of(self.content)
        if self.type == "tool_result":
            loads = toolbox.load(block.tool_name for block in self.content)
            # Templates have no flag for a failed call, so the text has to say it.
            text = f"Error: {text}" if self.is_error else text
            yield Message("tool", text, call_id=self.tool_use_id, loads=loads, attachments=attachments)
        elif self.type == "compaction":
            if text:
                yield Message("user", as_summary(text), attachments=attachments)
            for change in self.tool_changes:
                yield from change.messages(toolbox)
        else:
            yield from super().messages(toolbox)


def _references(result: Any) -> Any:
    return result.get("tool_references") if isinstance(result, dict) else None


class TurnConfig(Body):
    effort: Effort | None = None


class MessagesTurn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Many[ContentBlock],
        at_most("parts"),
        BeforeValidator(as_parts, json_schema_input_type=str | list[ContentBlock]),
    ] = ()
    clear_at: str = "never"
    output_config: TurnConfig = TurnConfig()

    def said(self, blocks: Sequence[ContentBlock]) -> Iterator[Message]:
        calls = tuple(ToolCall(b.id, b.name, b.input) for b in blocks if b.type == "tool_use")
        if self.role == "assistant":
            yield spoken("assistant", blocks, reasoning=joined(b.thinking for b in blocks), calls=calls)
            return
        yield spoken(self.role, blocks)
        if calls:
            yield Message("assistant", calls=calls)


def read_turns(turns: Sequence[MessagesTurn], toolbox: Toolbox) -> Iterable[Message]:
    last_question = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    for at, turn in enumerate(turns):
        cleared = turn.role == "system" and turn.clear_at == "next_user_message" and at < last_question
        if turn.role == "assistant" and not turn.content:
            yield Message("assistant")
        for stands_alone, blocks in groupby(turn.content, key=lambda block: block.stands_alone):
            if stands_alone:
                yield from (message for block in blocks for message in block.messages(toolbox))
            elif not cleared:
                yield from turn.said(list(blocks))
