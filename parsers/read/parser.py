"""The parser: feed it a model's text, in pieces of any size, and get events."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from mlx_fill.configs.format import Format, ReasoningMarkers
from mlx_fill.parsers.events import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    Event,
    Position,
    Reasoning,
    Section,
    Text,
)
from mlx_fill.parsers.message import ParsedMessage, collect
from mlx_fill.parsers.read.stops import Stops
from mlx_fill.parsers.read.syntax import ProseMode, compile_syntax
from mlx_fill.parsers.read.turn_reader import TurnReader
from mlx_fill.parsers.tools import Tool

_RAW = Format(name="raw", reasoning=ReasoningMarkers())
# What opens an assistant's turn, in the templates that put no marker of a format there.
_TURN_HEADER = re.compile(
    r"(?:\s|<[^<>\s]*>|\[/?[A-Z_|]+\]|\[\|\w+\|\]|[^\w\s]\S{0,8}ai\n"
    r"|(?:#+ ?)?(?i:assistant|model|response)\b:?)*"
)


class Parser:
    """Reads one reply. It never raises, and how the text is split never changes the message.

    `format` None is raw text. `prompt_tail` is the prompt from the start of the assistant's turn, and gives
    the starting state. A text in `special` counts as markup only when it is fed as a control token.
    `trim` False keeps the whitespace around reasoning and content; `by_key` asks for `ValueDelta` events.
    """

    def __init__(
        self,
        format: Format | None,
        tools: Sequence[Tool] = (),
        *,
        prompt_tail: str = "",
        in_reasoning: bool = False,
        special: frozenset[str] = frozenset(),
        stop: Sequence[str] = (),
        keep_stop: bool = False,
        trim: bool = True,
        by_key: bool = False,
    ) -> None:
        self._syntax = compile_syntax(format or _RAW, special, bool(tools))
        self._special = special
        self._stops = Stops(stop, keep_stop, self._read, self._stop_counts) if any(stop) else None
        self._finished = False
        self._past_calls = self._past_completed = 0  # The prompt's own, which are not the reply's.
        by_name = {tool.name: tool for tool in tools}
        self._turn = TurnReader(
            self._syntax, by_name, in_reasoning and bool(format), trim and bool(format), by_key
        )
        self._steps = self._turn.run()
        if format and prompt_tail:
            self._start_after(self._syntax.alphabet.encode(prompt_tail))

    @property
    def position(self) -> Position:
        position = self._turn.position
        if self._past_completed:
            position = replace(position, calls=max(position.calls - self._past_completed, 0))
        # Text that may begin a stop string has not been read yet.
        return replace(position, proven=False) if self._stops and self._stops.held else position

    @property
    def stopped(self) -> str | None:
        """The stop string that ended the reply."""
        return self._stops.matched if self._stops else None

    @property
    def ended(self) -> bool:
        """Whether the reply is over: by a stop string, or by markup that ends the turn."""
        return self._finished or self._turn.ended

    def feed(self, text: str, special: bool = False) -> list[Event]:
        if self._finished:
            return []
        if not self._stops:
            self._read(text, special)
            return self._drain()
        self._stops.feed(text, special)
        return self.finish() if self.stopped else self._drain()

    def finish(self, truncated: bool = False) -> list[Event]:
        """End the reply. `truncated` says that a limit ended it, and not the model."""
        if self._finished:
            return []
        self._finished = True
        if self._stops and not self.stopped:
            self._stops.feed("", False, last=True)
        if self.stopped:
            truncated = not self._syntax.closers.whole.search(self._syntax.alphabet.encode(self.stopped))
        self._turn.scan.end(truncated)
        next(self._steps, None)
        return self._drain()

    def _read(self, text: str, special: bool = False) -> None:
        if special and text in self._special:
            call = self._turn.calls.call
            text = self._syntax.alphabet.codes.get(text, text if call and call.key is not None else "")
        self._turn.scan.feed(text)
        next(self._steps, None)

    def _stop_counts(self, stop: str, ahead: str, last: bool) -> bool | None:
        """No stop counts in reasoning, in its markers, or in the whitespace that frames it."""
        turn, syntax = self._turn, self._syntax
        if turn.position.section is Section.REASONING or (stop.isspace() and turn.awaits_answer):
            return False
        if not (turn.may_reason and syntax.reasoning_start):
            return True
        opening = syntax.reasoning_start.whole if last else syntax.reasoning_start.growing
        match = opening.match(turn.scan.unread + syntax.alphabet.encode(ahead))
        return None if match and match.lastgroup == "open" else not match

    def _drain(self) -> list[Event]:
        events = self._turn.events
        if self._past_calls:
            events[:] = _renumbered(events, self._past_calls)
        drained = _merged(events) if len(events) > 1 else events.copy()
        events.clear()
        return drained

    def _start_after(self, tail: str) -> None:
        """Read the end of the prompt for the state that it leaves, and drop the events that it makes."""
        turn, syntax = self._turn, self._syntax
        for end in syntax.ends.whole.finditer(tail):
            tail = end.string[end.end() :]
        marker = syntax.prose[ProseMode.DROPPED].growing.search(tail)
        start = marker.start() if marker and not tail[: marker.start()].endswith("`") else len(tail)
        turn.channel.write(_TURN_HEADER.sub("", syntax.alphabet.decode(tail[:start]), count=1))
        turn.in_prompt = True
        self._read(tail[start:])
        turn.scan.floor = len(tail) - start
        turn.leave_prompt()
        # A call that the prompt has begun is reported whole, or its deltas would not be JSON.
        begun = [place for place, event in enumerate(turn.events) if isinstance(event, CallStart)]
        call = turn.calls.call
        still_open = bool(call and call.started and turn.calls.events is turn.events)
        del turn.events[: begun[-1] if still_open else None]
        self._past_calls, self._past_completed = len(begun) - int(still_open), turn.position.calls


def parse(
    text: str,
    format: Format | None,
    tools: Sequence[Tool] = (),
    *,
    prompt_tail: str = "",
    in_reasoning: bool = False,
    truncated: bool = False,
) -> ParsedMessage:
    """Read a whole reply."""
    parser = Parser(format, tools, prompt_tail=prompt_tail, in_reasoning=in_reasoning)
    return collect(parser.feed(text) + parser.finish(truncated))


def _renumbered(events: list[Event], past_calls: int) -> Iterator[Event]:
    for event in events:
        if not isinstance(event, CallStart | ArgumentsDelta | CallEnd):
            yield event
        elif event.index >= past_calls:
            yield replace(event, index=event.index - past_calls)


def _merged(events: list[Event]) -> list[Event]:
    """Join neighbouring pieces of one text, since each event costs the client a chunk."""
    merged: list[Event] = []
    for _, group in groupby(events, lambda event: (type(event), getattr(event, "key", None))):
        first, *rest = group
        if rest and isinstance(first, Text | Reasoning | ArgumentsDelta):
            merged.append(replace(first, text=first.text + "".join(getattr(e, "text", "") for e in rest)))
        else:
            merged += first, *rest
    return merged
