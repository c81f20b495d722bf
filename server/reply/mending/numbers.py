"""Reads a number that its schema does not allow as the nearest one that it does."""

import heapq
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from math import ceil, floor

from mlx_fill.server.reply.matcher import Matchers
from mlx_fill.server.reply.mending.quotes import ANY_TEXT

_NUMBER = rb"(?:-|-?\d[\d.]{0,40}(?:[eE][-+]?\d{0,2})?)"
# In tags, `<` may yet be the closing tag or more of a string.
_LAST_NUMBER = re.compile(rb"(?<![\w.+-])(%b)(\s{0,64}<?)\Z" % _NUMBER)
_ANY_NUMBER = re.compile(rb"(?<![\w.+-])%b(?![\d.])" % _NUMBER)
_DIGITS = re.compile(rb"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")
_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "const", "enum")
_STEP = Decimal("0.000001")  # Into an exclusive bound.
_MOST_TRIES = 256


def undecided_from(text: bytes) -> int:
    """The place of a number that `text` ends with."""
    found = _LAST_NUMBER.search(text)
    return found.start() if found else len(text)


def is_open(text: bytes) -> bool:
    """Whether `text` ends with a number that could go on."""
    found = _LAST_NUMBER.search(text)
    return bool(found and not found[2])


class Numbers:
    """The numbers that some schemas name. Only the grammar knows which of them hold at a place."""

    def __init__(self, schemas: Iterable[object]) -> None:
        self._limits, self._steps = {Decimal(0)}, {Decimal(1)}
        pending = [("", schema) for schema in schemas]
        while pending:
            keyword, value = pending.pop()
            if isinstance(value, dict):
                pending += value.items()
            elif isinstance(value, list):
                pending += ((keyword, item) for item in value)
            elif type(value) in (int, float) and keyword in _LIMITS:
                self._limits.add(Decimal(str(value)))
            elif type(value) in (int, float) and keyword == "multipleOf" and value:
                self._steps.add(Decimal(str(value)))

    def nearest(self, grammars: Matchers, text: bytes, endings: Iterable[bytes]) -> bytes | None:
        """`text` with the nearest legal number where it leaves the grammars. `endings` can end a value."""
        reached = [found for found in _ANY_NUMBER.finditer(text) if grammars.accepts(text[: found.start()])]
        if not reached:
            return None
        found = reached[-1]
        before, after = text[: found.start()], text[found.end() :]
        in_string = grammars.accepts(before + ANY_TEXT)
        # Within text, only closing markup shows that the number was meant as one.
        if in_string and after.lstrip()[:1] != b"<":
            return None
        digits = _DIGITS.match(found[0])
        for number in self._around(Decimal(digits[0].decode() if digits else 0)):
            value = before + number
            if not grammars.accepts(value):
                continue
            if in_string:
                fits = grammars.accepts(value + after)
            else:
                fits = grammars.is_complete(value) or any(grammars.accepts(value + end) for end in endings)
            if fits:
                return value + after
        return None

    def _around(self, wanted: Decimal) -> Iterator[bytes]:
        def nearest(numbers: Iterable[Decimal]) -> list[Decimal]:
            return heapq.nsmallest(_MOST_TRIES, numbers, key=lambda number: (abs(number - wanted), number))

        marks = [wanted, *(limit + side * _STEP for limit in nearest(self._limits) for side in (-1, 0, 1))]
        rounded = {cut(mark / step) * step for mark in marks for step in self._steps for cut in (floor, ceil)}
        for number in nearest({*marks, *rounded}):
            yield f"{number.normalize() + 0:f}".encode()
