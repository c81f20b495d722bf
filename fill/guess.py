"""What guess sources see and what they offer."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mlx_fill.parsers.events import Event, Position

Ended = tuple[str, tuple[str, ...]]  # The tool and the keys of a call whose closing markup is being written.

_FENCE = re.compile(rb"(?:\n|\\n)?```")
_FENCED_BYTES = 400


@dataclass(frozen=True, slots=True)
class Context:
    """The parts of a request that a reply may copy."""

    passages: Sequence[str] = ()
    focus: str = ""  # What the reply answers.
    last_tool: str | None = None  # Set if the conversation ends with this tool's result.
    arguments: Sequence[Mapping[str, object]] = ()  # Of the last few calls, the latest first.
    prediction: str = ""


class Span(NamedTuple):
    """Text that may come next. Spans of one `kind` are right about equally often, which is learned."""

    text: bytes
    source: str
    kind: Hashable
    prior: float  # The least chance of its first token, until there is experience of the kind.
    depth: int = 0  # Bytes of it already written. The deeper a span, the surer its next token.
    onward: float = 0.95  # The same prior for its later tokens.
    whole: bool = False  # What it copies ends here.
    tokens: Sequence[int] = ()  # Of all the spans up to here, where they are known without the tokenizer.
    leads: bool = False  # It knows which text is being copied, or how: it outranks others that begin alike.


def until_fence(text: bytes, written: bytearray) -> bytes:
    """A value that is copied from a code block ends with the block, unless it has fences of its own."""
    if b"```" in text and b"```" not in written[-_FENCED_BYTES:] and (fence := _FENCE.search(text)):
        return text[: fence.start()]
    return text


class Appetite(NamedTuple):
    """What the planner could use at most, so that no time goes into making more."""

    floor: float  # A guess whose first token is less likely than this cannot pay at any width.
    tokens: int


class Source(Protocol):
    def suggest(self, written: bytearray, position: Position) -> list[Span]:
        """Spans that continue the reply, one after the other. Takes the same time at any context length."""

    def advance(self, token: int, events: Sequence[Event]) -> None:
        """The model wrote this token, and the parser made these events of it."""

    def finish(self, events: Sequence[Event]) -> None: ...


class Draft(NamedTuple):
    """Tokens that a drafter has written, each with the probability that the drafter itself gave it."""

    tokens: Sequence[int]
    confidences: Sequence[float]
    source: str


@dataclass(frozen=True, slots=True)
class Guess:
    """Tokens to verify, each with its chance of being right if those before it are."""

    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()
    sources: Sequence[str] = ()
    price: float = field(default=0.0, kw_only=True)  # Of making each token, in single steps.

    def cut(self, width: int) -> "Guess":
        return Guess(self.tokens[:width], self.chances[:width], self.sources[:width], price=self.price)
