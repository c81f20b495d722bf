"""The reader of JSON and its relatives: Python's literals, and literals with a string marker of their own.

It streams, and writes valid JSON whatever it reads.
"""

import math
import re
import sys
from collections.abc import Callable, Iterable
from string import hexdigits

from mlx_fill.configs.format import Literals
from mlx_fill.parsers.alphabet import has_control
from mlx_fill.parsers.markers import CONTROL, Markers
from mlx_fill.parsers.scanner import Broken, Scanner, Step
from mlx_fill.parsers.writer import Writer, quoted

MAX_DEPTH = 100

_CONSTANTS = (("true", "True"), ("false", "False"), ("null", "None"))
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LOOSE_NUMBER = re.compile(r"[-+]?((0|[1-9](_?[0-9])*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORD = re.compile(r"[\w.+-]*")
_BARE_VALUE = re.compile(rf"[^,\]}})<\n{CONTROL}]*")
_NOTHING = re.compile("")


class LiteralSyntax:
    """JSON, unless `literals` says otherwise. `after` are the markers that may follow the arguments."""

    def __init__(self, literals: Literals | None = None, after: Iterable[str] = ()) -> None:
        self.brackets: str = literals.brackets if literals else "{}"
        self.assign: str = literals.assign if literals else ":"
        self.bare_keys = literals is not None
        self.key = re.compile(rf"[^{self.assign},{{}}()\[\]\n{CONTROL}]*")
        self.quote = quote = literals.quote if literals else ""
        self.raw = quote not in ("", "'", '"')
        self.raw_quote = Markers(quote=[quote] if self.raw else [])
        self.ends = {mark: Markers(end=[mark], escape=["\\"]) for mark in "'\""}
        self.ends |= {mark * 3: Markers(end=[mark * 3], escape=["\\"]) for mark in "'\""}
        self.python_quotes = Markers(quote=self.ends)
        # A template writes its own quote into a string as it is, so what follows has to agree.
        self.outer_ends = dict(self.ends)
        closing = self.brackets[1]
        if self.raw:
            agreeing = [quote] if has_control(quote) else [f"{quote} {mark}" for mark in ",:]})"]
            self.ends[quote] = self.outer_ends[quote] = Markers(end=agreeing)
        elif quote == "'":
            follows = [f", {{name}} {self.assign}", f", {closing}"]
            follows += [f"{closing} {mark}" for mark in ("]", f", {{name}}{self.brackets[0]}", *after)]
            self.outer_ends[quote] = Markers(end=[f"' {mark}" for mark in follows], escape=["\\"])


def python_to_json(text: str, syntax: LiteralSyntax) -> str | None:
    """The JSON for a whole text that is one literal, or None."""
    scan, out = Scanner(), Writer()
    scan.feed(text)
    scan.end(truncated=False)

    def read() -> Step[None]:
        yield from LiteralReader(scan, syntax, out).value()
        if not (yield from scan.finished()):
            raise Broken

    try:
        next(read(), None)
    except Broken:
        return None
    return "".join(out.pieces)


class LiteralReader:
    def __init__(self, scan: Scanner, syntax: LiteralSyntax, out: Writer) -> None:
        self._scan = scan
        self._syntax = syntax
        self._out = out

    def arguments(self) -> Step[None]:
        """Read a call's arguments: an object, or else a string that holds one, or null."""
        opening, closing = tuple(self._syntax.brackets)
        if (yield from self._scan.run()) == opening:
            return (yield from self._object(closing, self._syntax.assign, depth=0))
        if (text := (yield from self.text())) is None:
            if (yield from self._word(_WORD)) not in ("null", "None"):
                raise Broken
            text = ""
        inner = python_to_json(text.strip() or "{}", self._syntax)
        if not inner or not inner.startswith("{"):
            raise Broken
        return self._out.write(inner)

    def value(self, depth: int = 1) -> Step[None]:
        first = yield from self._scan.run()
        if depth > MAX_DEPTH:
            raise Broken
        if first == "{":
            yield from self._object("}", ":", depth)
        elif first in ("[", "("):
            yield from self._array("]" if first == "[" else ")", depth)
        elif quote := (yield from self._open_quote(first)):
            self._out.write('"')
            ends = self._syntax.outer_ends if depth == 1 else self._syntax.ends
            yield from self._string(quote, ends[quote], self._out.write_characters)
            self._out.write('"')
        else:
            word = yield from self._word(_BARE_VALUE if self._syntax.raw else _WORD)
            self._out.write(self._scalar(word))

    def text(self) -> Step[str | None]:
        """Read a whole string, if one stands here."""
        quote = yield from self._open_quote((yield from self._scan.run()))
        if not quote:
            return None
        pieces: list[str] = []
        yield from self._string(quote, self._syntax.ends[quote], pieces.append)
        return self._out.decode("".join(pieces))

    def expect(self, mark: str) -> Step[None]:
        if (yield from self._scan.run()) != mark:
            raise Broken
        self._scan.skip(mark)

    def more(self, closing: str, first: bool) -> Step[bool]:
        """Pass a comma or the closing bracket, and tell whether a member follows."""
        if not first and (yield from self._scan.run()) != closing:
            yield from self.expect(",")
        if (yield from self._scan.run()) != closing:
            return True
        self._scan.skip(closing)
        return False

    def _object(self, closing: str, assign: str, depth: int) -> Step[None]:
        out, first = self._out, True
        self._scan.skip("{")
        out.write("{")
        while (yield from self.more(closing, first)):
            if (key := (yield from self.text())) is None:
                key = yield from self._word(self._syntax.key if assign == self._syntax.assign else _WORD)
                if not (self._syntax.bare_keys or _JSON_NUMBER.fullmatch(key)):
                    raise Broken
            if depth == 0:
                out.key = key
            yield from self.expect(assign)
            out.write(f"{'' if first else ', '}{quoted(key)}: ")
            if depth == 0:
                out.begin_value()
            yield from self.value(depth + 1)
            if depth == 0:
                out.end_value()
            first = False
        out.write("}")

    def _array(self, closing: str, depth: int) -> Step[None]:
        first = True
        self._scan.skip("[")
        self._out.write("[")
        while (yield from self.more(closing, first)):
            self._out.write("" if first else ", ")
            yield from self.value(depth + 1)
            first = False
        self._out.write("]")

    def _open_quote(self, first: str) -> Step[str]:
        if first not in ("'", '"'):
            found = yield from self._scan.take(self._syntax.raw_quote)
        elif self._syntax.quote == "'":
            found = yield from self._scan.take(self._syntax.python_quotes)
        else:
            self._scan.skip(first)
            return first
        return found.text if found else ""

    def _string(self, quote: str, ends: Markers, sink: Callable[[str], None]) -> Step[None]:
        while found := (yield from self._scan.until(ends, sink)):
            if found.kind == "end":
                return self._scan.skip(quote)
            self._scan.skip(found.text)
            sink((yield from self._escape()))
        raise Broken

    def _escape(self) -> Step[str]:
        """What a backslash and the text after it stand for. One that escapes nothing is kept."""
        scan = self._scan
        letter = yield from scan.run(_NOTHING)
        if letter and (place := "\"'\\/bfnrt".find(letter)) >= 0:
            scan.skip(letter)
            return "\"'\\/\b\f\n\r\t"[place]
        if (code := (yield from self._code_point())) is None:
            return "\\"
        if 0xD800 <= code < 0xDC00 and (yield from scan.run(_NOTHING)) == "\\":
            start = scan.tell()
            scan.skip("\\")
            if 0xDC00 <= (low := (yield from self._code_point()) or 0) < 0xE000:
                return chr(0x10000 + (code - 0xD800 << 10) + low - 0xDC00)
            scan.seek(start)
        return "\N{REPLACEMENT CHARACTER}" if 0xD800 <= code < 0xE000 else chr(code)

    def _code_point(self) -> Step[int | None]:
        scan, start, digits = self._scan, self._scan.tell(), ""
        letter = yield from scan.run(_NOTHING)
        if length := {"x": 2, "u": 4, "U": 8}.get(letter, 0):
            scan.skip(letter)
            while len(digits) < length and (digit := (yield from scan.run(_NOTHING))) and digit in hexdigits:
                scan.skip(digit)
                digits += digit
            if len(digits) == length and int(digits, 16) <= sys.maxunicode:
                return int(digits, 16)
        scan.seek(start)
        return None

    def _word(self, characters: re.Pattern[str]) -> Step[str]:
        pieces: list[str] = []
        yield from self._scan.run(characters, pieces.append)
        if not (word := "".join(pieces).strip()):
            raise Broken
        return word

    def _scalar(self, word: str) -> str:
        for spellings in _CONSTANTS:
            if word in spellings:
                return spellings[0]
        if _LOOSE_NUMBER.fullmatch(word):
            if not math.isfinite(float(word)):
                return quoted(word)
            if _JSON_NUMBER.fullmatch(word):
                return word
            return str(float(word) if set(word) & set(".eE") else int(word))
        if self._syntax.raw:  # Models often forget a string marker that is all their own.
            return quoted(word)
        raise Broken
