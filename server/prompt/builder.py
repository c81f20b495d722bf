"""From a conversation to the prompt that the model sees."""

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlx_fill.fill.lru import Lru, digest
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.tools import Tool
from mlx_fill.server.engine.job import Mark
from mlx_fill.server.prompt.conversation import Conversation, Message, RequestError, extend_system
from mlx_fill.server.prompt.encoder import Encoded, Encoder, TooLongError
from mlx_fill.server.prompt.quirks import Json
from mlx_fill.server.prompt.template import ChatTemplate

_RESERVED_OPTIONS = frozenset(
    {"messages", "conversations", "tools", "documents", "chat_template", "add_generation_prompt"}
    | {"continue_final_message", "return_assistant_tokens_mask", "self"}
)


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    ids: list[int]
    tail: str  # The text from the start of the assistant's turn.
    marks: Mapping[int, Mark]
    mode: Json  # The template options in force.
    key: bytes  # Equal for equal modes and tools.


class PromptBuilder:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, context_tokens: int) -> None:
        self._template = template
        self._vocabulary = vocabulary
        self._context_tokens = context_tokens
        self.encoder = Encoder(vocabulary)
        self._tails: Lru[str] = Lru(64)
        self._openings: Lru[int] = Lru(64)

    def build(self, conversation: Conversation) -> Prompt:
        """Raises `RequestError`."""
        if conversation.text is not None:
            ids = self._encode(conversation.text, "prompt").ids
            return Prompt(conversation.text, ids, "", {len(ids) - 1: Mark.TURN}, {}, b"")

        defuse = self.encoder.defuse
        mode = self._mode(conversation)
        options = mode | self._documents(conversation)
        messages = [self._defuse_message(message) for message in _with_answer_schema(conversation)]
        shown = conversation.shown_tools
        tools = [Tool(defuse(tool.name), defuse(tool.description), defuse(tool.parameters)) for tool in shown]
        continues = conversation.continue_final and bool(messages[-1].content or messages[-1].reasoning)
        if conversation.continue_final and not continues:
            messages = messages[:-1] or [Message("user")]
        key = digest(mode, shown)
        if continues:
            text = self._render_unfinished(messages, tools, options)
            tail = self._after(text, messages[:-1] or [Message("user")], tools, options)
        else:
            text = self._template.render(messages, tools, options)
            # A generation prompt seldom varies, and finding it takes a second rendering.
            tail = self._tails.get((key, messages[-1].role)) or ""
            if not (tail and text.endswith(tail)):
                tail = self._tails.put((key, messages[-1].role), self._after(text, messages, tools, options))

        encoded = self._encode(text, "messages")
        system = [message for message in messages[:1] if message.role == "system"]
        opening = self._openings.fetch(
            (key, hash(system[0].content) if system else None),
            lambda: len(text) - len(self._after(text, [*system, Message("user", "\0")], tools, options)),
        )
        turn = len(encoded.ids) - len(self._vocabulary.encode(tail)) - 1
        marks = {
            encoded.span_start(opening): Mark.OPENING,
            turn: Mark.QUESTION if messages[-1].role == "user" else Mark.TURN,
        }
        readable = self.encoder.readable
        return Prompt(readable(text), encoded.ids, readable(tail), marks, mode, key)

    def _mode(self, conversation: Conversation) -> Json:
        if reserved := _RESERVED_OPTIONS & conversation.template_options.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)!r}.", "chat_template_kwargs")
        options = self._template.thinking.options(conversation.effort)
        return options | dict(self.encoder.defuse(conversation.template_options))

    def _documents(self, conversation: Conversation) -> Json:
        if not conversation.documents:
            return {}
        if "documents" not in self._template.source:
            raise RequestError("This model's chat template does not take documents.", "documents")
        return {"documents": self.encoder.defuse(conversation.documents)}

    def _defuse_message(self, message: Message) -> Message:
        defuse = self.encoder.defuse
        content, reasoning = message.content, message.reasoning
        if message.role == "assistant" and not reasoning and content.lstrip().startswith("<think>"):
            # Some clients send reasoning back inline, and the template must be able to tell it apart.
            thought, closed, answer = content.lstrip().removeprefix("<think>").partition("</think>")
            if closed and "</think>" in self._template.source:
                content, reasoning = answer.lstrip(), thought.strip()
        calls = tuple(replace(c, name=defuse(c.name), arguments=defuse(c.arguments)) for c in message.calls)
        return Message(message.role, defuse(content), defuse(reasoning), calls, message.call_id)

    def _render_unfinished(self, messages: Sequence[Message], tools: Sequence[Tool], options: Json) -> str:
        *history, last = messages
        field = "content" if last.content else "reasoning"
        end = secrets.token_hex(12)
        changes: dict[str, Any] = {field: getattr(last, field) + end, "calls": ()}
        rendered = self._template.render(
            [*history, replace(last, **changes)], tools, options, open_reply=False
        )
        text, found, _ = rendered.partition(end)
        if not found:
            raise RequestError(f"This model's chat template cannot continue a message's {field}.", "messages")
        return text

    def _after(self, text: str, messages: Sequence[Message], tools: Sequence[Tool], options: Json) -> str:
        """What `text` has beyond the rendering of these messages."""
        shorter = self._template.render(messages, tools, options, open_reply=False)
        return text[len(shorter if text.startswith(shorter) else os.path.commonprefix([text, shorter])) :]

    def _encode(self, text: str, param: str) -> Encoded:
        try:
            encoded = self.encoder.encode(text, self._context_tokens - 1)
        except TooLongError as error:
            raise RequestError(
                f"This model's maximum context length is {self._context_tokens} tokens. "
                f"However, your {param} resulted in at least {error.tokens} tokens. "
                f"Please reduce the length of the {param}.",
                param,
                "context_length_exceeded",
            ) from error
        if not encoded.ids:
            raise RequestError("The prompt is empty.", param)
        return encoded


def _with_answer_schema(conversation: Conversation) -> Sequence[Message]:
    """A grammar makes the answer valid, but only the prompt can tell the model what the fields mean."""
    if conversation.answer is None:
        return conversation.messages
    schema = json.dumps(conversation.answer.schema, ensure_ascii=False)
    return extend_system(
        conversation.messages, f"Give your final answer as JSON that fits this schema: {schema}"
    )
