"""From a conversation to the prompt that the model sees."""

import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlx_fill.configs.lru import Lru, digest
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.tools import Tool
from mlx_fill.server.prompt import attached, image_places, wording
from mlx_fill.server.prompt.encoder import Encoded, Encoder, TooLongError
from mlx_fill.server.prompt.length import LengthCheck
from mlx_fill.server.prompt.template.chat_template import ChatTemplate
from mlx_fill.server.prompt.template.quirks import Json
from mlx_fill.server.values.conversation import DEFAULT_EFFORT, Conversation, Message, RequestError, overlong
from mlx_fill.server.values.generation import Mark
from mlx_fill.server.values.input import Image, Tile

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
    key: bytes  # Equal for equal modes and shown tools.
    tiles: Sequence[Tile] = ()


class PromptBuilder:
    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        context_tokens: int,
        reader: attached.ImageReader | None = None,
    ) -> None:
        """`reader` is that of a model that sees."""
        self._template = template = template.seeing(reader.markup) if reader else template
        self._reader = reader
        self._vocabulary = vocabulary
        self._context_tokens = context_tokens
        self.encoder = Encoder(vocabulary)
        self._length = LengthCheck(template, self.encoder, context_tokens - 1)
        self._tails: Lru[str] = Lru(64)
        self._openings: Lru[int] = Lru(64)

    def build(self, conversation: Conversation) -> Prompt:
        """Raises `RequestError`."""
        try:
            return self._build(conversation)
        except TooLongError as error:
            raise overlong(self._context_tokens, error.tokens, "messages") from error

    def _build(self, conversation: Conversation) -> Prompt:
        defuse = self.encoder.defuse
        mode = self._mode(conversation)
        options = mode | self._documents(conversation)
        shown = conversation.shown_tools
        listed = conversation.tools if shown else ()
        tools = [
            Tool(defuse(tool.name), defuse(tool.description), defuse(tool.parameters)) for tool in listed
        ]
        conversation, images = self._with_attachments(conversation)
        messages = self._messages(conversation, shows_tools=bool(shown))
        continues = conversation.continue_final and bool(messages[-1].content or messages[-1].reasoning)
        if conversation.continue_final and not continues:
            messages = messages[:-1] or [Message("user")]
        self._length.check(messages, tools, options, whole=not continues)
        key = digest(mode, listed, () if shown == listed else shown)
        if continues:
            text = self._render_unfinished(messages, tools, options)
        else:
            text = self._template.render(messages, tools, options)
        in_order = self._in_order(images, messages, tools)
        final = (
            image_places.laid_out(text, self._reader.markup, in_order) if self._reader and in_order else text
        )
        encoded = self._encode(final)
        ids, tiles = self._with_slots(encoded.ids, in_order)

        if continues:
            tail = self._after(text, messages[:-1] or [Message("user")], tools, options)
        else:
            # A generation prompt seldom varies, and finding it takes a second rendering.
            tail = self._tails.get((key, messages[-1].role)) or ""
            if not (tail and text.endswith(tail)):
                tail = self._tails.put((key, messages[-1].role), self._after(text, messages, tools, options))
        # The opening is what conversations share: all that stands before the first user's words.
        system = [message for message in messages[:1] if message.role == "system"]
        opening_chars = self._openings.fetch(
            (key, hash(system[0].content) if system else None),
            lambda: len(text) - len(self._after(text, [*system, Message("user", "\0")], tools, options)),
        )
        before_tail = len(ids) - len(self._vocabulary.encode(tail)) - 1
        marks = {
            encoded.span_start(opening_chars): Mark.OPENING,
            before_tail: Mark.QUESTION if messages[-1].role == "user" else Mark.TURN,
        }
        readable = self.encoder.readable
        return Prompt(readable(final), ids, readable(tail), marks, mode, key, tiles)

    def _with_attachments(self, conversation: Conversation) -> tuple[Conversation, dict[bytes, Image]]:
        """Each becomes a note, or the label of one of the images that are returned, by key."""
        messages, parts = conversation.messages, self._template.images
        if not any(message.attachments for message in messages):
            return conversation, {}
        images: dict[bytes, Image] = {}

        def label(image: Image) -> str:
            images[image.key] = image
            return parts.label(image.key) if parts else ""

        outcomes = attached.outcomes(messages, self._reader, self._context_tokens - 1)
        written = (attached.written_out(m, own, label) for m, own in zip(messages, outcomes, strict=True))
        return replace(conversation, messages=tuple(written)), images

    def _in_order(
        self, images: Mapping[bytes, Image], messages: Sequence[Message], tools: Sequence[Tool]
    ) -> list[Image]:
        """As the template gets them: results may have been put in their calls' order."""
        if not (images and self._template.images):
            return []
        return [
            images[key] for key in self._template.images.keys_in(self._template.shape(messages, tools)[0])
        ]

    def _with_slots(self, ids: list[int], images: Sequence[Image]) -> tuple[list[int], list[Tile]]:
        if not (images and self._reader):
            return ids, []
        ids, tiles = image_places.with_slots(ids, self._vocabulary.control[self._reader.slot_token], images)
        if len(ids) >= self._context_tokens:
            raise TooLongError(len(ids))
        return ids, tiles

    def _mode(self, conversation: Conversation) -> Json:
        if reserved := _RESERVED_OPTIONS & conversation.template_options.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)!r}.", "chat_template_kwargs")
        thinking, effort = self._template.thinking, conversation.effort
        options = thinking.on if effort == DEFAULT_EFFORT else thinking.options(effort)
        return options | dict(self.encoder.defuse(conversation.template_options))

    def _documents(self, conversation: Conversation) -> Json:
        if not conversation.documents:
            return {}
        if "documents" not in self._template.source:
            raise RequestError("This model's chat template does not take documents.", "documents")
        return {"documents": self.encoder.defuse(conversation.documents)}

    def _messages(self, conversation: Conversation, shows_tools: bool) -> list[Message]:
        """With all that a template has no place for written into their text, and that text defused."""
        messages = [self._separate_reasoning(message) for message in conversation.messages]
        messages = wording.with_answer_schema(messages, conversation.answer)
        messages = list(wording.with_speakers(messages, conversation.continue_final))
        if shows_tools:
            messages = [wording.with_loaded_tools(message) for message in messages]
        messages = [self._defuse_message(message) for message in messages]
        if shows_tools and not conversation.tools:
            # No opening has shown how a call is written. The example's markers are the template's own.
            first = next(at for at, message in enumerate(messages) if message.loads)
            messages[first] = wording.with_example(messages[first], self._template.example)
        return messages

    def _separate_reasoning(self, message: Message) -> Message:
        """Some clients send reasoning back inline, and the template must be able to tell it apart."""
        if message.role != "assistant" or message.reasoning or "</think>" not in self._template.source:
            return message
        thought, closed, answer = message.content.lstrip().partition("</think>")
        if not (closed and thought.startswith("<think>")):
            return message
        return replace(message, content=answer.lstrip(), reasoning=thought.removeprefix("<think>").strip())

    def _defuse_message(self, message: Message) -> Message:
        defuse = self.encoder.defuse
        if not (message.calls or any(map(self.encoder.spells_control, (message.content, message.reasoning)))):
            return message
        calls = tuple(replace(c, name=defuse(c.name), arguments=defuse(c.arguments)) for c in message.calls)
        return replace(
            message, content=defuse(message.content), reasoning=defuse(message.reasoning), calls=calls
        )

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

    def _encode(self, text: str) -> Encoded:
        encoded = self.encoder.encode(text, self._context_tokens - 1)
        if not encoded.ids:
            raise RequestError("The prompt is empty.", "messages")
        return encoded
