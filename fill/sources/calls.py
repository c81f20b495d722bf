"""Guesses the rest of a tool call: whether one comes, its tool, its keys and the markup around its values."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from mlx_fill.fill.guess import Context, Ended, Span
from mlx_fill.fill.sources.habits import Habits, stems
from mlx_fill.fill.sources.library import escape
from mlx_fill.fill.sources.skeleton import Skeletons
from mlx_fill.fill.sources.values import FOCUS_CHARS, Values
from mlx_fill.parsers.events import ArgumentsDelta, CallEnd, CallStart, Event, Position, Section

_MOST_KEYS = 8
_SOURCE = "skeleton"


class CallSource:
    def __init__(self, skeletons: Skeletons, habits: Habits, context: Context) -> None:
        focus, last_tool = context.focus, context.last_tool
        self._skeletons = skeletons
        self._habits = habits
        self._tools = habits.tools
        self._call: list[str] = []  # The open call's name, then the pieces of its arguments.
        self._after_result = last_tool is not None
        self._cues = {f"after {last_tool}"} if last_tool else stems(focus[:400] + " " + focus[-200:])
        self._values = Values(habits, context)
        self.ended: Ended | None = None
        self._value: tuple[object, int] = (None, 0)  # Which value is open, and where its key ended.

    @cached_property
    def _ranked(self) -> tuple[list[str], bool]:
        return self._habits.rank_tools(self._cues)

    def suggest(self, written: bytearray, position: Position) -> list[Span]:
        if position.section is Section.REASONING:
            return []
        if position.section is Section.CONTENT:
            return self._open(written, position)
        if position.tool is None:
            return self._closing(written) or self._name(written)
        if position.key is None:
            return self._next_key(written, position.tool, position.keys)
        return self._in_value(written, position, position.tool, position.key)

    def close_value(self, position: Position) -> list[Span]:
        """What follows if the open value ends now."""
        if position.tool is None or position.key is None:
            return []
        return self._rest(position.tool, (*position.keys, position.key), "copied")

    def advance(self, token: int, events: Sequence[Event]) -> None:
        self._learn(events)

    def finish(self, events: Sequence[Event]) -> None:
        self._learn(events)

    def _learn(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, CallStart):
                self._call = [event.name]
            elif isinstance(event, ArgumentsDelta):
                self._call.append(event.text)
            elif isinstance(event, CallEnd) and event.complete:
                # Python has limits on digits and depth; JSON has none.
                with suppress(ValueError, RecursionError):
                    self._learn_call(self._call[0], json.loads("".join(self._call[1:])))

    def _learn_call(self, name: str, arguments: Mapping[str, object]) -> None:
        self._habits.learn_tool(self._cues, name)
        self._habits.learn_keys(name, list(arguments)[:_MOST_KEYS])
        self._values.learn(name, dict(list(arguments.items())[:_MOST_KEYS]))

    def _open(self, written: bytearray, position: Position) -> list[Span]:
        preamble, opener = self._skeletons.preamble, self._skeletons.opener
        if begun := _overlap(written, opener):
            first = Span(opener[begun:], _SOURCE, "opener", 0.3, begun)
        elif not position.calls and (preamble.startswith(written) or _ends_like(written, preamble)):
            lead = preamble[len(written) :] if preamble.startswith(written) else b""
            if not (lead or written[-1:].isspace()):
                lead = preamble[len(preamble.rstrip()) :]
            kind = ("call", self._after_result, self._ranked[1])
            first = Span(lead + opener, _SOURCE, kind, 0.4 if self._after_result else 0.7)
        else:
            return []
        return [first, *self._from_name(b"")]

    def _closing(self, written: bytearray) -> list[Span]:
        if self.ended is None:
            return []
        name, keys = self.ended
        markup = self._skeletons.joint(name, _last(keys), None).before_key
        done, depth = _resume(written, markup)
        if depth <= _resume(written, self._skeletons.opener)[1] and depth < done:  # Another call has begun.
            return []
        return [Span(markup[done:], _SOURCE, "closing", 0.95, depth)] if depth else []

    def _name(self, written: bytearray) -> list[Span]:
        opener = self._skeletons.opener
        at = written.rfind(opener[-6:], -120)
        if at >= 0 and (spans := self._from_name(bytes(written[at + len(opener[-6:]) :]))):
            return spans
        done, depth = _resume(written, opener)
        return (
            [Span(opener[done:], _SOURCE, "markup", 0.5, depth, onward=0.75), *self._from_name(b"")]
            if depth
            else []
        )

    def _from_name(self, begun: bytes) -> list[Span]:
        ranked, clear = self._ranked
        for name in ranked:
            spelled = name.encode()
            if spelled.startswith(begun):
                span = Span(
                    spelled[len(begun) :], _SOURCE, ("name", clear), 0.85 if clear else 0.4, len(begun)
                )
                return [span, *self._rest(name, (), "name")]
        return []

    def _next_key(self, written: bytearray, name: str, keys: tuple[str, ...]) -> list[Span]:
        """Between values: take up the likeliest joint that fits what is written."""
        options, _ = self._habits.rank_keys(name, keys)
        best: tuple[int, int, str | None] = (0, 0, None)
        for key in options[:_MOST_KEYS]:
            done, depth = _resume(written, b"".join(self._skeletons.joint(name, _last(keys), key)))
            if depth > best[0]:
                best = (depth, done, key)
        depth, done, key = best
        return _skip(self._rest(name, keys, "ended", [key]), done, depth) if depth else []

    def _in_value(self, written: bytearray, position: Position, name: str, key: str) -> list[Span]:
        keys = (*position.keys, key)
        joint = self._skeletons.joint(name, _last(position.keys), key)
        lead = joint.key + joint.after_key
        if self._value[0] != (position.calls, keys):
            if 0 < (begun := _overlap(written, lead)) < len(lead) and begun >= len(joint.key):
                return [
                    Span(lead[begun:], _SOURCE, "markup", 0.9, begun),
                    *self._value_and_rest(name, keys, b""),
                ]
            at = written.rfind(lead, -2_000)
            self._value = ((position.calls, keys), at + len(lead) if at >= 0 else len(written))
        start = self._value[1]
        short = len(written) - start <= FOCUS_CHARS
        if short and (spans := self._value_and_rest(name, keys, bytes(written[start:]))):
            return spans
        # The value may be over: the parser cannot say so until more of the markup is written.
        rest = self._rest(name, keys, "unknown")
        begun = _overlap(written, b"".join(span.text for span in rest[:2]))
        return _skip(rest, begun, begun) if len(written) > start else []

    def _rest(
        self, name: str, keys: tuple[str, ...], how: str, options: Sequence[str | None] = ()
    ) -> list[Span]:
        """From the end of the last of these keys' values."""
        ranked, seen = self._habits.rank_keys(name, keys)
        key = (options or ranked)[0]
        joint = self._skeletons.joint(name, _last(keys), key)
        prior = {"unknown": 0.15, "copied": 0.6}.get(how, 0.9 if seen else 0.75)
        spans = [Span(joint.before_key, _SOURCE, ("joint", how, seen), prior)]
        if key is None or not joint.key:
            return spans
        spans.append(Span(joint.key + joint.after_key, _SOURCE, ("key", seen), 0.95 if seen else 0.8))
        return spans + (self._value_and_rest(name, (*keys, key), b"") if len(keys) < _MOST_KEYS else [])

    def _value_and_rest(self, name: str, keys: tuple[str, ...], begun: bytes) -> list[Span]:
        for text, how, prior in self._values.candidates(
            self._tools[name], keys, begun.decode(errors="ignore")
        ):
            spelled = (escape(text) if self._skeletons.escapes else text).encode(errors="replace")
            if spelled.startswith(begun):
                span = Span(
                    spelled[len(begun) :], "echo", ("value", how), max(prior, 0.7 * bool(begun)), len(begun)
                )
                return [span, *self._rest(name, keys, "word" if how == "word" else "value")]
        return []


def _last(keys: Sequence[str]) -> str | None:
    return keys[-1] if keys else None


def _ends_like(written: bytearray, preamble: bytes) -> bool:
    """Whether the reply has just written the preamble's last marker."""
    return bool(preamble.strip()) and written[-64:].rstrip().endswith(preamble.split()[-1])


def _overlap(written: bytearray, text: bytes) -> int:
    """The length of the longest start of `text` with which `written` ends."""
    if not written:
        return 0
    at = len(text)
    while (at := text.rfind(written[-1:], 0, at)) >= 0:
        if written.endswith(text[: at + 1]):
            return at + 1
    return 0


def _resume(written: bytearray, text: bytes) -> tuple[int, int]:
    """(end, length) of the longest ending of `written` that occurs in `text`."""
    found = (0, 0)
    for size in range(1, min(len(written), len(text)) + 1):
        if (at := text.find(written[-size:])) < 0:
            break
        found = (at + size, size)
    return found


def _skip(spans: list[Span], done: int, depth: int) -> list[Span]:
    """The spans without their first `done` bytes, of which `depth` were seen written."""
    for at, span in enumerate(spans):
        if done < len(span.text):
            return [span._replace(text=span.text[done:], depth=min(done, depth)), *spans[at + 1 :]]
        done -= len(span.text)
    return []
