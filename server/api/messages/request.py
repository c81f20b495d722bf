"""The body of POST /v1/messages, and the conversation that it means."""

import re
from dataclasses import replace
from typing import Annotated, ClassVar

from mlx_fill.server.api.http.limits import at_most
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.messages.tool_types import DeclaredTool, MessagesToolChoice, toolbox_of
from mlx_fill.server.api.messages.turns import MessagesTurn, read_turns
from mlx_fill.server.api.shared.answers import AnswerFormat, Constrained
from mlx_fill.server.api.shared.content import Content, attachments_of, joined, whole_turns
from mlx_fill.server.api.shared.fields import Body, Many, Stop, TokenLimit, Unsupported
from mlx_fill.server.api.shared.templated import Effort, Templated
from mlx_fill.server.values.conversation import AnswerSchema, Conversation, Message, RequestError
from mlx_fill.server.values.generation import Limits

# Claude Code changes this line with every request, which would defeat the prefix cache.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


class OutputConfig(Body):
    effort: Effort | None = None
    format: AnswerFormat | None = None


class MessagesRequest(Templated, Constrained):
    own_words: ClassVar = {"response_format": "output_config.format", "stop": "stop_sequences"}

    messages: Annotated[Many[MessagesTurn], at_most("messages")]
    system: Content = ()
    tools: Annotated[Many[DeclaredTool], at_most("tools")] = ()
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    max_tokens: TokenLimit = None
    stop_sequences: Stop = ()
    output_config: OutputConfig = OutputConfig()
    output_format: AnswerFormat | None = None
    thread: Json | None = None
    compaction: Unsupported = None
    container: Unsupported = None
    mcp_servers: Unsupported = None

    def conversation(self) -> Conversation:
        if self.thread is not None:
            message = "thread: this server keeps no threads. Send the whole conversation without the field."
            raise RequestError(message, "thread", "thread_unsupported_request")
        if not any(turn.content or turn.role == "assistant" for turn in self.messages):
            raise RequestError("messages: every message is empty.", "messages")
        system = joined(BILLING_LINE.sub("", part.text) for part in self.system)
        opening = Message("system", system, attachments=attachments_of(self.system))
        toolbox = toolbox_of(self.tools)
        turns = whole_turns(read_turns(self.messages, toolbox))
        conversation = toolbox.conversation((opening, *turns) if system else turns, self.tool_choice.choice())
        final = conversation.messages[-1]
        answer, grammar = self.answer_form(self._answer())
        return replace(
            conversation,
            answer=answer,
            grammar=grammar,
            effort=self._effort(),
            thinking_budget=self.budget(),
            template_options=self.chat_template_kwargs,
            continue_final=final.role == "assistant" and not final.calls,
            sampling=self.sampling(),
            limits=Limits(self.max_tokens, tuple(filter(None, self.stop_sequences))),
        )

    def _answer(self) -> AnswerSchema | None:
        answer_format = self.output_config.format or self.output_format
        answer = answer_format.answer() if answer_format else None
        return replace(answer, strict=True) if answer else None

    def _effort(self) -> str:
        """Thinking is off unless asked for, since clients then read the first block as text."""
        levels = [self.output_config.effort, *(turn.output_config.effort for turn in self.messages)]
        latest = next(filter(None, reversed(levels)), None)
        return self.effort(latest or ("medium" if self.thinking else None)) or "none"
