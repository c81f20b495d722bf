"""The text of messages. A client sends its history again with every turn, so no kind of part is refused."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, model_validator

from mlx_fill.server.api.http.limits import at_most
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.shared import attachments
from mlx_fill.server.api.shared.fields import Body, Many
from mlx_fill.server.values.attachment import Attachment
from mlx_fill.server.values.conversation import Message

Role = Literal["system", "developer", "user", "assistant"]

# Where the dialects' blocks and items keep readable text: first what labels it, and then the text itself.
LABEL_KEYS = ("title", "filename", "url", "context")
TEXT_KEYS = (
    *("source", "text", "refusal", "snippet", "content", "output", "outputs", "result", "results"),
    *("stdout", "stderr", "logs", "lines", "tabs", "current_time"),
    *("error", "error_code", "error_message", "message"),
)


def joined(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def read_as_part(value: Any) -> Json:
    """Whatever a model could read in a block or item of any type, as the fields of one `Part`."""
    found: list[Attachment] = []
    return {"type": "text", "text": _text_in(value, found), "attached": tuple(found)}


def _text_in(value: Any, found: list[Attachment]) -> str:
    if isinstance(value, str):
        return "" if value.startswith("data:") and ";base64," in value[:100] else value
    if isinstance(value, list):
        return joined(_text_in(item, found) for item in value)
    if not isinstance(value, dict):
        return ""
    if value.get("type") == "text" and "data" in value:  # The source of a plain-text document.
        return _text_in(value["data"], found)
    kind = attachments.kind_of(value)
    if kind and not _holds_text(value):
        return attachments.stand_in(kind, value, found)
    return joined(_text_in(value.get(key), found) for key in (*LABEL_KEYS, *TEXT_KEYS))


def _holds_text(attachment: Json) -> bool:
    source = attachment.get("source")
    return "text" in attachment or (isinstance(source, dict) and source.get("type") in ("text", "content"))


class Part(Body):
    """A part of any type outside `known` is read as the text that it holds."""

    known: ClassVar[tuple[str, ...]] = ("text", "input_text", "output_text", "reasoning_text", "summary_text")

    type: str = "text"
    text: str = ""
    attached: attachments.Attachments = ()  # Those whose marks are in the text.

    @model_validator(mode="before")
    @classmethod
    def _read_any_type(cls, part: Any) -> Any:
        if isinstance(part, str):
            return {"text": part}
        if not isinstance(part, dict) or part.get("type") in cls.known:
            return part
        is_stored = part.keys() == {"text", "attached"}
        return part if is_stored else cls.in_known_terms(part)

    @classmethod
    def in_known_terms(cls, part: Json) -> Json:
        return read_as_part(part)


def as_parts(content: Any) -> Any:
    if isinstance(content, int | float):
        raise ValueError("must be a string or an array of parts")
    return [content] if isinstance(content, str | dict) else content


Content = Annotated[
    Many[Part], at_most("parts"), BeforeValidator(as_parts, json_schema_input_type=str | list[Part])
]


def text_of(parts: Iterable[Part]) -> str:
    return joined(part.text for part in parts)


def as_summary(text: str) -> str:
    return f"This summary stands for the conversation so far. Go on from where it ends.\n\n{text}"


def attachments_of(parts: Iterable[Part]) -> tuple[Attachment, ...]:
    return tuple(attachment for part in parts for attachment in part.attached)


def spoken(role: Role | Literal["tool"], parts: Sequence[Part], **fields: Any) -> Message:
    role = "system" if role == "developer" else role
    return Message(role, text_of(parts), attachments=attachments_of(parts), **fields)


def whole_turns(pieces: Iterable[Message]) -> tuple[Message, ...]:
    """Joins an assistant turn that a dialect sends as separate reasoning, text and calls."""
    messages: list[Message] = []
    for role, group in groupby(pieces, key=lambda piece: piece.role):
        run = list(group)
        if role == "assistant":
            content, reasoning = joined(m.content for m in run), joined(m.reasoning for m in run)
            calls = tuple(call for m in run for call in m.calls)
            files = tuple(attachment for m in run for attachment in m.attachments)
            run = [Message(role, content, reasoning, calls, attachments=files)]
        messages += run
    return tuple(messages)
