"""The state machine of one assistant turn: which text is reasoning, which is content, where calls begin."""

import re
from collections.abc import Mapping

from mlx_fill.parsers.events import Event, Position, Reasoning, SearchQuery, Section, Text
from mlx_fill.parsers.read.alphabet import has_control
from mlx_fill.parsers.read.call_reader import CallReader
from mlx_fill.parsers.read.markers import Sighting
from mlx_fill.parsers.read.prose import Channel
from mlx_fill.parsers.read.scanner import Reading, Scanner
from mlx_fill.parsers.read.syntax import ProseMode, Syntax
from mlx_fill.parsers.tools import Tool

_SPACE = re.compile(r"\s*")
_MODE_AFTER = (
    ("reasoning", ProseMode.REASONING),
    ("reasoning_end", ProseMode.FRESH),
    ("content", ProseMode.CONTENT),
    ("content_end", ProseMode.DROPPED),
    ("drop", ProseMode.DROPPED),
    ("fallback", ProseMode.FALLBACK),
    ("search", ProseMode.SEARCH),
    ("separator", ProseMode.SEARCH),
)


class TurnReader:
    def __init__(
        self, syntax: Syntax, tools: Mapping[str, Tool], in_reasoning: bool, trim: bool, by_key: bool
    ) -> None:
        self.events: list[Event] = []
        self.scan = Scanner()
        self.calls = CallReader(self.scan, syntax, tools, self.events, by_key)
        self.content = Channel(self.events, Text, trim)
        self.reasoning = Channel(self.events, Reasoning, trim)
        self.in_prompt = False  # Whether the text being read is the prompt's.
        self._syntax = syntax
        # No grammar watches a fence, so a strict tool's schema could not be kept there.
        loose = {name: tool for name, tool in tools.items() if not tool.strict}
        self._fenced = CallReader(self.scan, syntax, loose, [], by_key) if loose and syntax.forms else None
        self._in_fence = False
        self._has_reasoned = False
        self._mode = ProseMode.REASONING if in_reasoning else ProseMode.FRESH
        self._fallback: list[str] = []
        self._query: list[str] = []
        self._queries = 0
        self._spoiled = False  # Whether a call has broken down, after which no markup is certain.
        self._sure = False  # Whether the opener being read is certainly not a mere mention.
        self._opener = ""
        # While tentative calls are being read: the number of calls that were completed before them.
        self._completed_before: int | None = None
        # The offset up to which openers are known to be mere mentions: in reasoning, and in content's code.
        self._mentions_end = {Section.REASONING: 0, Section.CONTENT: 0}
        self.ended = False

    @property
    def channel(self) -> Channel:
        return self.reasoning if self._mode is ProseMode.REASONING else self.content

    @property
    def position(self) -> Position:
        calls, call = self.calls, self.calls.call
        completed = calls.completed if self._completed_before is None else self._completed_before
        if self._mode is ProseMode.REASONING and (self._completed_before is not None or not calls.inside):
            return Position(Section.REASONING, calls=completed)
        proven = not (self._spoiled or calls.strays or self._in_fence or self.content.quoting.quoted)
        if not calls.inside:
            return Position(Section.CONTENT, proven, completed)
        if not call:
            return Position(
                Section.CALL, proven and (self._sure or calls.named), completed, opener=self._opener
            )
        proven &= bool(call.tool) or (call.name is None and (self._sure or calls.named))
        tool = call.name if call.tool else None
        return Position(Section.CALL, proven, completed, tool, call.keys, call.key, self._opener)

    @property
    def may_reason(self) -> bool:
        """Whether reasoning can open here."""
        return not self.calls.inside and (
            self._mode is not ProseMode.CONTENT or self._syntax.format.reasoning.anywhere
        )

    @property
    def awaits_answer(self) -> bool:
        """Whether reasoning has closed, and only whitespace has followed."""
        idle = not (self.content.begun or self.calls.inside or self.calls.started or self.scan.unread)
        return self._has_reasoned and idle

    def leave_prompt(self) -> None:
        self.in_prompt = self._has_reasoned = False
        self.content.forget()
        self.reasoning.forget()

    def run(self) -> Reading[None]:
        scan = self.scan
        while (found := (yield from self._next_marker())) and found.kind != "end":
            if found.kind in ("call", "bare"):
                yield from self._calls(found)
            elif self._is_only_text(found):
                self._say_marker(found)
            else:
                scan.skip(found.text)
                self._obey(found)
        self.ended = True
        if not found and scan.truncated:
            self.channel.cut_short()
        self._enter(ProseMode.DROPPED)
        if not self.content.begun:
            self.content.write("".join(self._fallback))

    def _next_marker(self) -> Reading[Sighting | None]:
        if self._fenced and self._mode in (ProseMode.FRESH, ProseMode.CONTENT) and not self.content.begun:
            yield from self._fenced_call(self._fenced)
        if self._mode is ProseMode.FRESH:
            yield from self.scan.run(_SPACE, self._say)
            if found := (yield from self.scan.peek(self._syntax.prose[ProseMode.FRESH])):
                return found
            self._mode = ProseMode.CONTENT
        return (yield from self.scan.until(self._syntax.prose[self._mode], self._say))

    def _fenced_call(self, reader: CallReader) -> Reading[None]:
        """A code fence is a call if it holds one JSON call, and is the whole answer."""
        scan, form = self.scan, self._syntax.fenced
        yield from scan.run(_SPACE, self._say)
        if self.in_prompt or self.content.begun or self.calls.started:
            return
        if (yield from scan.run()) != "`":
            return
        start, self._fenced, self._in_fence = scan.tell(), None, True
        yield from reader.read(bare=True, forms=[form])
        is_one_call = reader.started == reader.completed == 1 and reader.closed and not reader.strays
        if is_one_call and ((yield from scan.finished()) or (yield from scan.peek(self._syntax.answer_end))):
            self.events += reader.events
            self.calls.started = self.calls.completed = 1
        else:
            scan.seek(start)
        self._in_fence = False

    def _say(self, text: str) -> None:
        text = self._syntax.alphabet.decode(text)
        if self._mode is ProseMode.FALLBACK:
            self._fallback.append(text)
        elif self._mode is ProseMode.SEARCH:
            *lines, rest = text.split("\n")
            for line in lines:
                self._query.append(line)
                self._end_query()
            self._query.append(rest)
        elif self._mode is not ProseMode.DROPPED:
            self.channel.write(text)

    def _say_marker(self, found: Sighting) -> None:
        """Pass on a marker as ordinary text."""
        start = self.scan.tell()
        self.scan.skip(found.text)
        self._mode = ProseMode.CONTENT if self._mode is ProseMode.FRESH else self._mode
        self._say(self.scan.since(start))

    def _is_only_text(self, found: Sighting) -> bool:
        """True for a marker that opens what is already open, or closes a citation that is not."""
        if found.kind in ("cite", "cite_end"):
            return self.channel.citing == (found.kind == "cite")
        thinking = self._syntax.format.reasoning
        repeated = found.kind == "reasoning" and self._mode is ProseMode.REASONING and self.reasoning.begun
        return repeated and bool(thinking.close) and not thinking.anywhere

    def _obey(self, found: Sighting) -> None:
        if found.kind == "cite":
            self._mode = ProseMode.CONTENT if self._mode is ProseMode.FRESH else self._mode
            self.channel.open_citation()
        elif found.kind == "cite_end":
            self.channel.close_citation(found.slots["sources"])
        elif found.kind != "skip":
            self._enter(dict(_MODE_AFTER)[found.kind])

    def _enter(self, mode: ProseMode) -> None:
        self._has_reasoned |= self._mode is ProseMode.REASONING
        self.channel.interrupt()
        self._end_query()
        self._mode = mode

    def _end_query(self) -> None:
        if query := "".join(self._query).strip():
            self.events.append(SearchQuery(self._queries, query))
            self._queries += 1
        self._query.clear()

    def _calls(self, found: Sighting) -> Reading[None]:
        quoting, bare = self.content.quoting, found.kind == "bare"
        if bare and (
            self._mode is not ProseMode.FRESH or quoting.in_code
        ):  # The prompt may have opened the code.
            usual = any(form.bare_is_usual for form in self._syntax.forms)
            if not (usual and quoting.line_is_blank) or quoting.in_code:
                return self._say_marker(found)
        self._opener = self._syntax.alphabet.decode(found.text)
        self._sure = not bare and (quoting.line_is_blank or has_control(found.text))
        # Where reasoning has no closing marker, a call is what ends it.
        tentative = bool(self._syntax.reasoning_end) if self._mode is ProseMode.REASONING else quoting.in_code
        if tentative:
            return (yield from self._tentative_calls(found))
        start, completed = self.scan.tell(), self.calls.completed
        yield from self.calls.read(bare)
        if self.scan.tell() == start:
            return self._say_marker(found)
        if self.calls.completed > completed or not self.calls.strays:
            self._enter(ProseMode.FRESH)
        if strays := self.calls.strays:
            self.calls.strays = []
            self._spoiled |= self._sure or self.calls.named
            if self._mode is not ProseMode.REASONING or self.calls.named:
                self._mode = ProseMode.CONTENT
            self._say("".join(strays))
        return None

    def _tentative_calls(self, found: Sighting) -> Reading[None]:
        """Calls in reasoning or in code are real only if they end the turn, so their events are held back."""
        section = Section.REASONING if self._mode is ProseMode.REASONING else Section.CONTENT
        scan, calls, start = self.scan, self.calls, self.scan.tell()
        if start < self._mentions_end[section]:
            return self._say_marker(found)
        started, self._completed_before, calls.events = calls.started, calls.completed, []
        following: Sighting | None = found
        real = False
        while following and following.kind == "call":
            completed = calls.completed
            yield from calls.read(bare=False)
            if not (real := calls.completed > completed and not calls.strays):
                break
            finished = yield from scan.finished()
            following = yield from scan.peek(self._syntax.turn)
            real = finished or following is not None
        text, self._mentions_end[section] = scan.since(start), scan.tell()
        held_events, calls.events, calls.strays = calls.events, self.events, []
        # One that breaks off inside a value swallows the end of reasoning, and the real call after it.
        closed = self._syntax.reasoning_end.whole.search(text) if self._mode is ProseMode.REASONING else None
        if real and not (closed and self._syntax.openers.whole.search(text, closed.end())):
            self.events += held_events
            self._enter(ProseMode.FRESH)
            started, self._completed_before = calls.started, calls.completed
        elif calls.completed > self._completed_before and self._mode is not ProseMode.REASONING:
            self._say(text)
        else:
            scan.seek(start)
            self._say_marker(found)
        calls.started, calls.completed, self._completed_before = started, self._completed_before, None
        return None
