"""The body of POST /v1/messages, and the conversation that it means."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from mlx_fill.parsers.tools import Tool, ToolCall
from mlx_fill.server.api.fields import (
    Body,
    Content,
    Effort,
    Many,
    Only,
    Stop,
    Templated,
    TokenBudget,
    TokenCount,
    Unsupported,
    joined,
    text_as_part,
    text_of,
    whole_turns,
)
from mlx_fill.server.api.limits import at_most
from mlx_fill.server.api.tools import AnswerFormat, Arguments, Schema, ToolName, choose, distinct
from mlx_fill.server.api.wire import Json
from mlx_fill.server.engine.job import Limits
from mlx_fill.server.prompt.conversation import AnswerSchema, Conversation, Message, RequestError, ToolChoice

# Claude Code changes this line with every request, which would defeat the prefix cache.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


class DocumentSource(Body):
    type: Annotated[str, Only(("text", "content"))]
    data: str = ""
    content: Content = ()


class TextBlock(Body):
    type: Annotated[str, Only(("text", "document", "tool_reference"))]
    text: str = ""
    tool_name: str = ""
    title: str = ""
    context: str = ""
    source: DocumentSource | None = None

    def as_text(self) -> str:
        if self.source:
            return joined((self.title, self.context, self.source.data, text_of(self.source.content)))
        return self.text or self.tool_name


class ContentBlock(TextBlock):
    type: Annotated[
        str, Only(("text", "document", "thinking", "redacted_thinking", "tool_use", "tool_result"))
    ]
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Arguments = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Annotated[
        Many[TextBlock],
        at_most("parts"),
        BeforeValidator(text_as_part, json_schema_input_type=str | list[TextBlock]),
    ] = ()
    is_error: bool = False


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Many[ContentBlock],
        at_most("parts"),
        BeforeValidator(text_as_part, json_schema_input_type=str | list[ContentBlock]),
    ] = ()

    def messages(self) -> Iterator[Message]:
        misplaced = "tool_result" if self.role == "assistant" else "tool_use"
        if any(block.type == misplaced for block in self.content):
            raise RequestError(
                f"messages: a {misplaced} block cannot be in a turn of {self.role}.", "messages"
            )
        if self.role == "assistant":
            calls = tuple(ToolCall(b.id, b.name, b.input) for b in self.content if b.type == "tool_use")
            yield Message("assistant", _text(self.content), joined(b.thinking for b in self.content), calls)
            return
        for is_result, blocks in groupby(self.content, key=lambda block: block.type == "tool_result"):
            if is_result:
                yield from map(_result, blocks)
            else:
                yield Message(self.role, _text(blocks))


def _text(blocks: Iterable[TextBlock]) -> str:
    return joined(block.as_text() for block in blocks)


def _result(block: ContentBlock) -> Message:
    # Templates have no flag for a failed call, so the text has to say it.
    return Message("tool", "Error: " * block.is_error + _text(block.content), call_id=block.tool_use_id)


class MessagesTool(Body):
    type: Annotated[str, Only(("custom",))] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Schema = Field(default_factory=dict)
    strict: bool = False


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self, tools: Sequence[Tool]) -> ToolChoice:
        if self.type == "tool":
            return choose(tools, "required", [self.name], parallel=False)
        mode = "required" if self.type == "any" else self.type
        return choose(tools, mode, None, not self.disable_parallel_tool_use)


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: TokenBudget | None = None


class OutputConfig(Body):
    effort: Effort | None = None
    format: AnswerFormat | None = None


class MessagesRequest(Templated):
    own_words: ClassVar = {"response_format": "output_config.format", "stop": "stop_sequences"}

    messages: Annotated[Many[Turn], at_most("messages")]
    system: Content = ()
    tools: Annotated[Many[MessagesTool], at_most("tools")] = ()
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    max_tokens: TokenCount | None = None
    stop_sequences: Stop = ()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: AnswerFormat | None = None
    thread: Json | None = None
    container: Unsupported = None
    mcp_servers: Unsupported = None

    def conversation(self) -> Conversation:
        if self.thread is not None:
            message = "thread: this server keeps no threads. Send the whole conversation without the field."
            raise RequestError(message, "thread", "thread_unsupported_request")
        system = joined(BILLING_LINE.sub("", part.text) for part in self.system)
        turns = whole_turns(message for turn in self.messages for message in turn.messages())
        if not turns:
            raise RequestError("messages: every message is empty.", "messages")
        tools = distinct(Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools)
        answer_format = self.output_config.format or self.output_format
        answer = answer_format.answer() if answer_format else None
        return Conversation(
            messages=(Message("system", system), *turns) if system else turns,
            tools=tools,
            tool_choice=self.tool_choice.choice(tools),
            answer=AnswerSchema(answer.schema, strict=True) if answer else None,
            effort=self._effort(),
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            template_options=self.chat_template_kwargs,
            continue_final=turns[-1].role == "assistant" and not turns[-1].calls,
            sampling=self.sampling(),
            limits=Limits(self.max_tokens, tuple(filter(None, self.stop_sequences))),
        )

    def _effort(self) -> str:
        """Thinking is off unless asked for, since clients then read the first block as text."""
        if self.thinking is None:
            return self.output_config.effort or "none"
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"
