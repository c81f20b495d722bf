"""The reader of JSON and its relatives: Python's literals, and literals with a string marker of their own.

It streams, and writes valid JSON whatever it reads. A value takes its schema's type where that loses nothing.
"""

import math
import re
import sys
from collections.abc import Callable, Iterable
from string import hexdigits

from mlx_fill.configs.format import Literals
from mlx_fill.parsers.read.alphabet import has_control
from mlx_fill.parsers.read.call_writer import JsonWriter, quoted
from mlx_fill.parsers.read.markers import CONTROL, Markers
from mlx_fill.parsers.read.scanner import Broken, Reading, Scanner
from mlx_fill.parsers.schema import NO_SCHEMA, Schema, admits

MAX_DEPTH = 100

_CONSTANTS = (("true", "True"), ("false", "False"), ("null", "None"))
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LOOSE_NUMBER = re.compile(r"[-+]?((0|[1-9](_?[0-9])*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORD = re.compile(r"[\w.+-]*")
_BARE_VALUE = re.compile(rf"[^,\]}})<\n{CONTROL}]*")
_NOTHING = re.compile("")  # A run of this passes no text, and so only looks at the next character.
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
# What a quotation may begin with, and nothing that follows a string can.
_QUOTATION_START = re.compile(r"[\w$/.~%*#@({-]")
# A quote that could as well end a key, or the last value of an object.
_STRUCTURAL_QUOTE = Markers(quote=['" :', '" }'])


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


JSON = LiteralSyntax()


def literal_to_json(
    text: str, syntax: LiteralSyntax = JSON, schema: Schema = NO_SCHEMA, depth: int = 1
) -> str:
    """The JSON for a whole text that is one literal, or ""."""
    scan, out = Scanner.over(text), JsonWriter()

    def read() -> Reading[None]:
        yield from LiteralReader(scan, syntax, out).value(schema, depth)
        if not (yield from scan.finished()):
            raise Broken

    try:
        next(read(), None)
    except Broken:
        return ""
    return "".join(out.pieces)


def _kind(value: str) -> str:
    """The type of a value that a reader has written."""
    kinds = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
    return kinds.get(value[0]) or ("integer" if value.lstrip("-").isdigit() else "number")


class LiteralReader:
    def __init__(self, scan: Scanner, syntax: LiteralSyntax, out: JsonWriter) -> None:
        self._scan = scan
        self._syntax = syntax
        self._out = out

    def arguments(self, schema: Schema) -> Reading[None]:
        """Read a call's arguments: an object, or else a string that holds one, or null.

        The caller writes the closing brace, since it may find more arguments.
        """
        opening, closing = tuple(self._syntax.brackets)
        if (yield from self._scan.run()) == opening:
            return (yield from self._members(closing, self._syntax.assign, schema, depth=0))
        if (text := (yield from self.text())) is None:
            if (yield from self._word(_WORD)) not in ("null", "None"):
                raise Broken
            text = ""
        inner = literal_to_json(text.strip() or "{}", self._syntax)
        if not inner.startswith("{"):
            raise Broken
        return (yield from LiteralReader(Scanner.over(inner), JSON, self._out).arguments(schema))

    def argument(self, key: str, schema: Schema) -> Reading[None]:
        """Read the value of one of the call's arguments."""
        out = self._out
        out.key = key
        out.write(f"{', ' if out.ended else ''}{quoted(key)}: ")
        out.begin_value()
        yield from self.value(schema.member(key), in_object=True)
        out.end_value()

    def value(self, schema: Schema = NO_SCHEMA, depth: int = 1, in_object: bool = False) -> Reading[None]:
        first, out = (yield from self._scan.run()), self._out
        if depth > MAX_DEPTH:
            raise Broken
        if first == "{":
            yield from self._members("}", ":", schema, depth)
            out.write("}")
        elif first in ("[", "("):
            yield from self._array("]" if first == "[" else ")", schema, depth)
        elif quote := (yield from self._open_quote(first)):
            ends = (self._syntax.outer_ends if depth == 1 else self._syntax.ends)[quote]
            # In a list, no key shows whether a loose quote divides two items.
            quotations = in_object and quote == '"'
            if (types := schema.types()) and "string" not in types:
                pieces: list[str] = []
                yield from self._string(quote, ends, pieces.append, quotations)
                out.write(_unquoted(out.decode("".join(pieces)), schema, depth))
            else:
                out.write('"')
                yield from self._string(quote, ends, out.write_characters, quotations)
                out.write('"')
        else:
            word = yield from self._word(_BARE_VALUE if self._syntax.raw else _WORD)
            out.write(self._scalar(word, schema.types()))

    def text(self) -> Reading[str | None]:
        """Read a whole string, if one stands here."""
        quote = yield from self._open_quote((yield from self._scan.run()))
        if not quote:
            return None
        pieces: list[str] = []
        yield from self._string(quote, self._syntax.ends[quote], pieces.append)
        return self._out.decode("".join(pieces))

    def expect(self, mark: str) -> Reading[None]:
        if (yield from self._scan.run()) != mark:
            raise Broken
        self._scan.skip(mark)

    def more(self, closing: str, first: bool) -> Reading[bool]:
        """Pass a comma or the closing bracket, and tell whether a member follows."""
        if not first and (yield from self._scan.run()) != closing:
            yield from self.expect(",")
        if (yield from self._scan.run()) != closing:
            return True
        self._scan.skip(closing)
        return False

    def _members(self, closing: str, assign: str, schema: Schema, depth: int) -> Reading[None]:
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
            if depth == 0:
                yield from self.argument(key, schema)
            else:
                out.write(f"{'' if first else ', '}{quoted(key)}: ")
                yield from self.value(schema.member(key), depth + 1, in_object=True)
            first = False

    def _array(self, closing: str, schema: Schema, depth: int) -> Reading[None]:
        count = 0
        self._scan.skip("[")
        self._out.write("[")
        while (yield from self.more(closing, first=not count)):
            self._out.write(", " if count else "")
            yield from self.value(schema.item(count), depth + 1)
            count += 1
        self._out.write("]")

    def _open_quote(self, first: str) -> Reading[str]:
        if first not in ("'", '"'):
            found = yield from self._scan.take(self._syntax.raw_quote)
        elif self._syntax.quote == "'":
            found = yield from self._scan.take(self._syntax.python_quotes)
        else:
            self._scan.skip(first)
            return first
        return found.text if found else ""

    def _string(
        self, quote: str, ends: Markers, sink: Callable[[str], None], quotations: bool = False
    ) -> Reading[None]:
        """With `quotations`, a pair of unescaped quotes is part of the string, unless that is in doubt."""
        scan, last, in_quotation = self._scan, "", False

        def write(text: str) -> None:
            nonlocal last
            last = text[-1:] or last
            sink(text)

        while found := (yield from scan.until(ends, write)):
            if found.kind == "escape":
                scan.skip(found.text)
                write((yield from self._escape()))
                continue
            if in_quotation and (yield from scan.peek(_STRUCTURAL_QUOTE)):
                raise Broken
            scan.skip(quote)
            if not in_quotation:
                may_open = quotations and not last.isalnum()
                if not (may_open and _QUOTATION_START.match((yield from scan.run(_NOTHING)))):
                    return
            in_quotation = not in_quotation
            write(quote)
        raise Broken

    def _escape(self) -> Reading[str]:
        """What a backslash and the text after it stand for. One that escapes nothing is kept."""
        scan = self._scan
        letter = yield from scan.run(_NOTHING)
        if letter in _ESCAPES:
            scan.skip(letter)
            return _ESCAPES[letter]
        if (code := (yield from self._code_point())) is None:
            return "\\"
        if 0xD800 <= code < 0xDC00 and (yield from scan.run(_NOTHING)) == "\\":
            start = scan.tell()
            scan.skip("\\")
            if 0xDC00 <= (low := (yield from self._code_point()) or 0) < 0xE000:
                return chr(0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00))
            scan.seek(start)
        return "\N{REPLACEMENT CHARACTER}" if 0xD800 <= code < 0xE000 else chr(code)

    def _code_point(self) -> Reading[int | None]:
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

    def _word(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self._scan.run(characters, pieces.append)
        if not (word := "".join(pieces).strip()):
            raise Broken
        return word

    def _scalar(self, word: str, types: frozenset[str]) -> str:
        value = _constant_or_number(word)
        if not value:
            # Models often forget a string marker that is all their own, and the quotes around 0071 or 1.2.3.
            if self._syntax.raw or ("string" in types and word[0].isdigit()):
                return quoted(word)
            raise Broken
        if "string" in types and value != "null" and not admits(types, _kind(value)):
            return quoted(word)
        return value


def _constant_or_number(word: str) -> str:
    for spellings in _CONSTANTS:
        if word in spellings:
            return spellings[0]
    if not _LOOSE_NUMBER.fullmatch(word):
        return ""
    is_integer = word.lstrip("-").isdigit() and len(word) <= sys.int_info.default_max_str_digits
    if not (is_integer or math.isfinite(float(word))):
        return quoted(word)
    if _JSON_NUMBER.fullmatch(word):
        return word
    return str(float(word) if set(word) & set(".eE") else int(word))


def _unquoted(text: str, schema: Schema, depth: int) -> str:
    """For a string where the schema allows none: the value that it spells, if that is allowed."""
    value = literal_to_json(text, JSON, schema, depth + 1) if text.strip()[:1] not in "\"'" else ""
    return value if value and admits(schema.types(), _kind(value)) else quoted(text)
