"""What a parser reports: events as the text arrives, and where in the reply it stands."""

from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True, slots=True)
class ArgumentsDelta:
    """A piece of the call's arguments. The pieces of a complete call join into a JSON object."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class ValueDelta(ArgumentsDelta):
    """On request, a piece of one argument's value. The pieces of a key join into that value's JSON."""

    key: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    """Follows every `CallStart`. A call that was cut off or broke down is not `complete`: never run it."""

    index: int
    complete: bool = True


@dataclass(frozen=True, slots=True)
class CitedResult:
    """One result of one call. A request's documents are the results of call 0."""

    call: int
    result: int


@dataclass(frozen=True, slots=True)
class Citation:
    """`start` and `end` count code points in the reasoning or the content, without markup."""

    start: int
    end: int
    text: str
    sources: tuple[CitedResult, ...]
    in_reasoning: bool


@dataclass(frozen=True, slots=True)
class SearchQuery:
    index: int
    text: str


Event = Reasoning | Text | CallStart | ArgumentsDelta | CallEnd | Citation | SearchQuery


class Section(Enum):
    REASONING = "reasoning"
    CONTENT = "content"
    CALL = "call"  # From a complete call opener to the end of that call's closing markup.


@dataclass(frozen=True, slots=True)
class Position:
    section: Section
    # False wherever markup may only be quoted: in reasoning, in a code fence or quotation, after a
    # malformed call, and in bare JSON that has not named a tool yet.
    proven: bool = False
    calls: int = 0  # Calls completed so far.
    tool: str | None = None  # The open call's tool, once its name is whole.
    keys: tuple[str, ...] = ()  # The open call's arguments whose values have certainly ended.
    key: str | None = None  # The argument whose key is whole and whose value has not certainly ended.
    opener: str = ""  # The marker that opened these calls, as the model spelled it.
