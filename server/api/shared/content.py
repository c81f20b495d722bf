"""The text of messages. A client sends its history again with every turn, so no kind of part is refused."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, model_validator

from mlx_fill.server.api.http.limits import at_most
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.shared import attachments
from mlx_fill.server.api.shared.fields import Body, Many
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


def text_in(value: Any) -> str:
    """Whatever a model could read in a block or item of any type, with a stand-in for each attachment."""
    if isinstance(value, str):
        return "" if value.startswith("data:") and ";base64," in value[:100] else value
    if isinstance(value, list):
        return joined(map(text_in, value))
    if not isinstance(value, dict):
        return ""
    if value.get("type") == "text" and "data" in value:  # The source of a plain-text document.
        return text_in(value["data"])
    kind = attachments.kind_of(value)
    if kind and not _holds_text(value):
        return attachments.stand_in(kind, value)
    return joined(text_in(value.get(key)) for key in (*LABEL_KEYS, *TEXT_KEYS))


def _holds_text(attachment: Json) -> bool:
    source = attachment.get("source")
    return "text" in attachment or (isinstance(source, dict) and source.get("type") in ("text", "content"))


class Part(Body):
    """A part of any type outside `known` is read as the text that it holds."""

    known: ClassVar[tuple[str, ...]] = ("text", "input_text", "output_text", "reasoning_text", "summary_text")

    type: str = "text"
    text: str = ""

    @model_validator(mode="before")
    @classmethod
    def _read_any_type(cls, part: Any) -> Any:
        if isinstance(part, str):
            return {"text": part}
        if isinstance(part, dict) and part.get("type") not in cls.known:
            return cls.in_known_terms(part)
        return part

    @classmethod
    def in_known_terms(cls, part: Json) -> Json:
        return {"text": text_in(part)}


def as_parts(content: Any) -> Any:
    return [content] if isinstance(content, str | dict) else content


Content = Annotated[
    Many[Part], at_most("parts"), BeforeValidator(as_parts, json_schema_input_type=str | list[Part])
]


def text_of(parts: Iterable[Part]) -> str:
    return joined(part.text for part in parts)


def as_summary(text: str) -> str:
    return f"This summary stands for the conversation so far. Go on from where it ends.\n\n{text}"


def spoken(role: Role, text: str, name: str = "") -> Message:
    return Message("system" if role == "developer" else role, text, name=name)


def whole_turns(pieces: Iterable[Message]) -> tuple[Message, ...]:
    """Joins an assistant turn that a dialect sends as separate reasoning, text and calls."""
    messages: list[Message] = []
    for role, group in groupby(pieces, key=lambda piece: piece.role):
        run = list(group)
        if role == "assistant":
            content, reasoning = joined(m.content for m in run), joined(m.reasoning for m in run)
            run = [Message(role, content, reasoning, tuple(call for m in run for call in m.calls))]
        messages += run
    return tuple(messages)
