"""A whole reply: the collected stream."""

from collections.abc import Iterable
from dataclasses import dataclass

from mlx_fill.parsers.events import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    Citation,
    Event,
    Reasoning,
    SearchQuery,
    Text,
)


@dataclass(frozen=True, slots=True)
class ParsedCall:
    name: str
    arguments: str  # A JSON object.


@dataclass(frozen=True, slots=True)
class ParsedMessage:
    content: str = ""
    reasoning: str = ""
    calls: tuple[ParsedCall, ...] = ()  # The complete ones.
    citations: tuple[Citation, ...] = ()
    search_queries: tuple[str, ...] = ()


def collect(events: Iterable[Event]) -> ParsedMessage:
    content: list[str] = []
    reasoning: list[str] = []
    calls: list[ParsedCall] = []
    citations: list[Citation] = []
    queries: list[str] = []
    name = ""
    arguments: list[str] = []
    for event in events:
        match event:
            case Text():
                content.append(event.text)
            case Reasoning():
                reasoning.append(event.text)
            case CallStart():
                name, arguments = event.name, []
            case ArgumentsDelta():
                arguments.append(event.text)
            case CallEnd(complete=True):
                calls.append(ParsedCall(name, "".join(arguments)))
            case Citation():
                citations.append(event)
            case SearchQuery():
                queries.append(event.text)
    return ParsedMessage("".join(content), "".join(reasoning), tuple(calls), tuple(citations), tuple(queries))
