"""Gives a type to a value that was written as plain text."""

import re
from typing import Literal

from mlx_fill.parsers.read.call_writer import JsonWriter
from mlx_fill.parsers.read.literal_reader import literal_to_json
from mlx_fill.parsers.schema import Schema, admits, type_of
from mlx_fill.parsers.strict_json import strict_json

Hint = Literal["string", "json", ""]  # What the markup says of the value.

_LONGEST_SCALAR = 400
_SCALAR_START = re.compile(r"[-+.\w]*\s*")


class TextValue:
    """Streams a value once it can only be a string. Any other is held, since it may yet fail to parse."""

    def __init__(self, out: JsonWriter, schema: Schema, hint: Hint, nested: bool) -> None:
        self._out = out
        self._types = types = schema.types()
        self._schema = schema
        self._hint = hint
        self._nested = nested
        self._held: list[str] = []
        self._start = ""  # The first characters after any whitespace.
        self._may_be_string = not types or "string" in types
        self._streaming = False
        if self._may_be_string and (hint == "string" or (types == {"string"} and not hint)):
            self._stream()

    def write(self, text: str) -> None:
        if self._streaming:
            return self._out.write_characters(text)
        self._held.append(text)
        if self._may_be_string and not self._hint and len(self._start) <= _LONGEST_SCALAR:
            self._start = (self._start + text).lstrip()[: _LONGEST_SCALAR + 1]
            if not self._may_be_other():
                self._stream()
        return None

    def close(self) -> None:
        if not self._streaming:
            if (value := self._parsed(self._out.decode("".join(self._held)).strip())) is not None:
                return self._out.write(value)
            self._stream()
        return self._out.write('"')

    def _stream(self) -> None:
        self._streaming = True
        self._out.write('"')
        self._out.write_characters("".join(self._held))

    def _may_be_other(self) -> bool:
        first = self._start[:1]
        if first and first in "{[(\"'":
            kind = {"{": "object", "[": "array", "(": "array"}.get(first)
            return not self._types or kind in self._types
        word = self._start.rstrip()
        return len(word) <= _LONGEST_SCALAR and bool(_SCALAR_START.fullmatch(self._start))

    def _parsed(self, text: str) -> str | None:
        """The JSON of the value that the text spells, or None if it is to be taken as a string."""
        types = self._types
        if not text:
            if self._nested and not self._may_be_string and types & {"object", "array"}:
                return "{}" if "object" in types else "[]"
            return "null" if self._hint == "json" or ("null" in types and "string" not in types) else None
        kind = _json_type(text)
        # With a schema, Python's literals count too, and the values inside take their types.
        may_change = self._schema.node is not None and (
            kind in ("", "object", "array") or "string" not in types
        )
        if may_change and (typed := literal_to_json(text, schema=self._schema)):
            text, kind = typed, _json_type(typed)
        if "string" not in types:
            return text if kind else None
        allowed = types | {"null"} if self._hint == "json" else types - {"string"}
        return text if admits(allowed, kind) else None


def _json_type(text: str) -> str:
    """The type of a JSON text, or "" if it is none."""
    try:
        return type_of(strict_json(text))
    except (ValueError, RecursionError):
        return ""
