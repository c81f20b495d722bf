"""Reads one section of calls, from its opener to its closing markup."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from mlx_fill.configs.format import Envelope
from mlx_fill.parsers.events import Event
from mlx_fill.parsers.read.call_writer import CallWriter, JsonWriter
from mlx_fill.parsers.read.literal_reader import JSON, LiteralReader, LiteralSyntax
from mlx_fill.parsers.read.scanner import Broken, Reading, Scanner
from mlx_fill.parsers.read.syntax import CallForm, Syntax
from mlx_fill.parsers.read.tag_reader import TagReader, TagSyntax, unescape
from mlx_fill.parsers.schema import NO_SCHEMA, Schema
from mlx_fill.parsers.tools import Tool

_BETWEEN_CALLS = re.compile(r"[\s,;}]*")  # A brace too many is a common slip.
_BARE_EXTRAS = ("type", "id")


class _Unsettled(NamedTuple):
    """A call whose brackets have closed. They may yet prove to be the text of a string with a loose quote."""

    call: CallWriter
    start: int
    end: int


class CallReader:
    def __init__(
        self, scan: Scanner, syntax: Syntax, tools: Mapping[str, Tool], events: list[Event], by_key: bool
    ) -> None:
        self.events = events
        self.started = 0
        self.completed = 0
        self.call: CallWriter | None = None
        self.inside = False  # Whether the scanner stands within the markup of calls.
        self.named = False  # Whether this section has named a tool, declared or not.
        self.closed = False  # Whether this section's closing marker was there.
        self.strays: list[str] = []  # The section's text that is no call.
        self._scan = scan
        self._syntax = syntax
        self._tools = tools
        self._by_key = by_key
        self._bare = False
        self._stray_start: int | None = None
        self._unsettled: _Unsettled | None = None

    def read(self, bare: bool, forms: Sequence[CallForm] = ()) -> Reading[None]:
        """Read from an opener, as far as the text is calls. If it is none, the scanner may not have moved.

        A `bare` opener is only a bracket, so what follows is a call only if it names a declared tool.
        """
        scan = self._scan
        start = furthest = scan.tell()
        self.inside, self.named, self.closed, self.strays, self._bare = True, False, False, [], bare
        for form in forms or self._syntax.forms:
            scan.seek(start)
            scan.starved, self._stray_start = False, start
            with suppress(Broken):
                yield from self._section(form)
            if self.named or scan.starved:
                break
            furthest = max(furthest, scan.tell())
        else:
            scan.seek(furthest)
        undeclared = self.call and self.call.name is not None and not self.call.tool
        cut_off = scan.starved and not undeclared and (self.named or not bare)
        self.inside, self.call = False, None
        if self._unsettled:
            self._settle(complete=not (yield from self._string_goes_on(form, self._unsettled.end)))
        if cut_off:
            scan.skip_rest()  # A call that was cut off is not an answer.
        else:
            self._keep_stray()

    def _settle(self, complete: bool = True) -> None:
        """End the call whose end was in doubt, if there is one. An incomplete one becomes stray text."""
        if self._unsettled:
            self._unsettled.call.close(complete)
            if not complete:
                self.completed -= 1
                self._stray_start = self._unsettled.start
        self._unsettled = None

    def _string_goes_on(self, form: CallForm, end: int) -> Reading[bool]:
        """Whether the text from a call's `end` to the next markup reads as the rest of one of its strings."""
        scan, here, pieces = self._scan, self._scan.tell(), list[str]()
        scan.seek(end)
        found = yield from scan.until(form.aftermath, pieces.append)
        scan.seek(here)
        if found and found.kind == "string_end":
            return True
        line = "".join(pieces).partition("\n")[0]
        if scan.truncated and not found and (begun := form.aftermath.growing.search(line)):
            line = line[: begun.start() + 1]  # The cut fell in what may be the next call's opening.
        return '"' in line

    def _keep_stray(self) -> None:
        if self._stray_start is not None:
            self.strays.append(self._scan.since(self._stray_start))
        self._stray_start = None

    def _section(self, form: CallForm) -> Reading[None]:
        scan, calls = self._scan, form.calls
        if not (yield from scan.take(form.section_open)) and not form.unwrapped:
            raise Broken
        may_be_list = calls.listed or isinstance(calls.arguments, Envelope)
        if listed := (yield from scan.run()) == "[" and may_be_list:
            scan.skip("[")
            yield from scan.run()
        while True:
            if (yield from self._call(form)):
                self._stray_start = None
            self.inside = bool(listed or form.section_close)
            if not (self.inside or form.section_open or form.separator or may_be_list):
                return
            end = scan.tell()
            yield from scan.run(_BETWEEN_CALLS)
            if (yield from scan.take(form.separator)):
                end = scan.tell()
                yield from scan.run()
            if not (yield from scan.peek(form.start)):
                break
            self.inside = True
            self._keep_stray()
            self._stray_start = scan.tell()
        if listed and (yield from scan.run()) == "]":
            scan.skip("]")
            end = scan.tell()
            if form.section_close:
                yield from scan.run()
        if (yield from scan.take(form.section_close)):
            self._settle()
            self.closed = True
        else:
            scan.seek(end)

    def _call(self, form: CallForm) -> Reading[bool]:
        """Read one call, and tell whether its tool is declared."""
        self.call = call = CallWriter(self.events, self.started, self._syntax.alphabet.decode, self._by_key)
        try:
            if isinstance(form.calls.arguments, Envelope):
                assert isinstance(form.reader, LiteralSyntax)
                yield from self._envelope(form, form.calls.arguments, form.reader, call)
            else:
                yield from self._head(form, call)
                yield from self._arguments(form, call)
            if form.close:
                yield from self._scan.run()
                if not (yield from self._scan.take(form.close)) and not self._scan.starved:
                    yield from self._expect_end(form)
        except Broken:
            call.close(complete=False)
            self.started += call.started
            raise
        if call.started and not form.close and isinstance(form.reader, LiteralSyntax):
            self._unsettled = _Unsettled(call, self._stray_start or 0, self._scan.tell())
        else:
            call.close(complete=True)
        self.started += call.started
        self.completed += call.started
        self.call = None
        return call.started

    def _head(self, form: CallForm, call: CallWriter) -> Reading[None]:
        # The name is whole before the rest of the marker is.
        for step, markers in ((self._scan.peek, form.name), (self._scan.take, form.open)):
            if not (found := (yield from step(markers))):
                raise Broken
            call.name = unescape(found.slots["name"], form.calls.escaped)
            call.tool = self._tools.get(call.name)
        self._name(call, call.name or "")

    def _name(self, call: CallWriter, name: str) -> None:
        call.name, call.tool = name, self._tools.get(name)
        if self._bare and not (call.tool or self.named):
            raise Broken
        self.named = True
        self._settle()

    def _arguments(self, form: CallForm, call: CallWriter) -> Reading[None]:
        scan, schema = self._scan, _schema(call)
        if isinstance(form.reader, TagSyntax):
            return (yield from TagReader(scan, form.reader, call, schema, self._tools).arguments())
        yield from scan.run()
        if (yield from scan.peek(form.close)):
            return call.write("{}")
        yield from LiteralReader(scan, form.reader, call).arguments(schema)
        return call.write("}")

    def _envelope(
        self, form: CallForm, keys: Envelope, syntax: LiteralSyntax, call: CallWriter
    ) -> Reading[None]:
        scan = self._scan
        reader = LiteralReader(scan, syntax, call)
        early = JsonWriter(call.decode)  # Arguments before the name wait for the schema that types them.
        first, has_arguments, has_others = True, False, False
        yield from reader.expect("{")
        while True:
            if has_arguments and call.name and (yield from scan.run()) not in (",", "}"):
                yield from self._expect_end(form)  # Only the envelope's brace is missing.
                break
            if not (yield from reader.more("}", first)):
                break
            first = False
            key = yield from reader.text()
            yield from reader.expect(":")
            if key in keys.name_key and call.name is None:
                self._name(call, (yield from reader.text()) or "")
                if has_arguments:
                    again = Scanner.over("".join(early.pieces) + "}")
                    yield from LiteralReader(again, JSON, call).arguments(_schema(call))
            elif key in keys.arguments_key and not has_arguments:
                has_arguments = True
                out = early if call.name is None else call
                yield from LiteralReader(scan, syntax, out).arguments(_schema(call))
            elif key in keys.arguments_key and key not in _schema(call).keys().declared:
                raise Broken  # Either set of arguments may be the one that was meant.
            elif key is None or (self._bare and not has_arguments and key not in _BARE_EXTRAS):
                raise Broken
            elif has_arguments and _is_late_argument(key, keys, call):
                yield from reader.argument(key, _schema(call))
            else:
                has_others = has_others or key not in (keys.id_key, *_BARE_EXTRAS)
                yield from LiteralReader(scan, syntax, JsonWriter()).value()
        # Other keys in place of the arguments are arguments gone astray. The call must not run without.
        if call.name is None or (not has_arguments and (has_others or self._bare)):
            raise Broken
        return call.write("}" if has_arguments else "{}")

    def _expect_end(self, form: CallForm) -> Reading[None]:
        """Where a call's own closing markup is missing, what follows must show that the call is over."""
        if not ((yield from self._scan.finished()) or (yield from self._scan.peek(form.after))):
            raise Broken


def _schema(call: CallWriter) -> Schema:
    return Schema.of(call.tool.parameters) if call.tool else NO_SCHEMA


def _is_late_argument(key: str, keys: Envelope, call: CallWriter) -> bool:
    """Whether a key after the arguments is one of them, left outside by a brace that came too soon."""
    taken = (*keys.name_key, *keys.arguments_key, keys.id_key, *_BARE_EXTRAS, *call.ended)
    return key not in taken and key in _schema(call).keys().declared
