"""A reply's text on its way to the grammars, with the part that is held back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

from mlx_fill.parsers.grammar.landmarks import Landmarks
from mlx_fill.server.reply.matcher import Matchers
from mlx_fill.server.reply.mending import numbers, quotes
from mlx_fill.server.reply.mending.keys import JsonKeys
from mlx_fill.server.reply.mending.quotes import ANY_TEXT

_MOST_HELD = 400


@dataclass(frozen=True, slots=True)
class Detour:
    """Where the model may not write what it wants: what is kept of the held text, and what is forced next."""

    kept: bytes
    forced: bytes = b""
    ends_number: bool = False  # Whether `kept` ends with a number, to which no digit may be added.


class Mender:
    """`text` in every method is the held text and a token after it."""

    def __init__(self, grammars: Matchers, marks: Landmarks, limits: numbers.Numbers) -> None:
        self._grammars = grammars
        self.marks = marks
        self._limits = limits
        self._json_keys = JsonKeys()

    def reading(self, text: bytes, keys: Sequence[str]) -> bytes | None:
        """What the model meant, if the grammars have that. `keys` are the call's arguments so far."""
        grammars = self._grammars
        if grammars.accepts(text):
            return None if self._repeats_key(text, keys) else text
        if not (self.marks.tagged and self.marks.key_tail.search(text)):  # A tag has quotes of its own.
            if grammars.accepts(escaped := quotes.escaped(grammars, text)):
                return escaped
            if quotes.is_too_soon(grammars, text):
                return text
        if nearest := self._with_nearest_number(text):
            if numbers.is_open(text):
                return text  # It is judged once it is whole.
            if grammars.accepts(nearest):
                return nearest
        closed = self._with_value_closed(text) if self.marks.tagged else ()
        return next(filter(grammars.accepts, closed), None)

    def ending(self, held: bytes) -> bytes | None:
        """The reading of the held text with which the reply could end."""
        readings = [held, self._with_nearest_number(held) or held, *self._with_value_closed(held)]
        return next(filter(self._grammars.is_complete, readings), None)

    def undecided_from(self, text: bytes) -> int:
        """The place from which `text` has to be held."""
        marks = self.marks
        places = [quotes.undecided_from(self._grammars, text), numbers.undecided_from(text)]
        places += [
            found.start() for tail in (marks.markup_tail, marks.key_tail) if (found := tail.search(text))
        ]
        return next((at for at in sorted(places) if len(text) - at <= _MOST_HELD), len(text))

    def is_finished(self, text: bytes) -> bool:
        return self._grammars.is_complete(text) and not quotes.ends_quotation(self._grammars, text)

    def detour(self, held: bytes, refused: bytes | None, keys: Sequence[str]) -> Detour:
        """The way on from a refused token that changes no value. None stands for the end of the turn."""
        if refused is None:
            return self._towards_the_end(self._staying(held))
        text = held + refused
        repeated = self._grammars.accepts(text) and self._repeats_key(text, keys)
        key = self.marks.whole_key.search(text) if repeated else self.marks.key_tail.search(text)
        # A key that begins like no declared one would be turned into some other key, with an invented value.
        unwanted = key and (repeated or (key["name"] and key.start("name") >= len(held)))
        if key and unwanted and (closing := self._closing_after(text[: key.start()])):
            return _from(held, closing)
        if markup := self._markup_instead(held, text):
            return markup
        for at in quotes.closing_quotes(self._grammars, text):
            if at >= len(held) and self._grammars.accepts(text[: at + 1]):
                return _from(held, text[: at + 1])
        return self._staying(held)

    def _staying(self, held: bytes) -> Detour:
        """Keeps what is legal of the held text, with any number that it ends in taken as whole."""
        whole = self._with_nearest_number(held) if numbers.is_open(held) else None
        if whole:
            return Detour(whole, ends_number=True)
        while not self._grammars.accepts(held):
            held = held[:-1]
        return Detour(held)

    def _with_nearest_number(self, text: bytes) -> bytes | None:
        return self._limits.nearest(self._grammars, text, self.marks.after_number)

    def _with_value_closed(self, text: bytes) -> list[bytes]:
        """The ways to put a forgotten end of a value before the markup that `text` ends with."""
        marks = self.marks
        if not (tail := marks.markup_tail.search(text) or marks.whole_key.search(text)):
            return []
        places = range(tail.end() - len(tail[0].lstrip()), len(text))
        if marks.tagged:  # Raw text would take a closing tag anywhere, even inside another.
            closed = self._is_closed(text[: places.start]) or text.startswith(
                marks.value_closes, places.start
            )
            places = places[: 0 if closed else 1]
        return [text[:at] + close + text[at:] for at in places for close in marks.value_closes]

    def _is_closed(self, text: bytes) -> bool:
        """Whether a value's closing tag stands at the end of `text`."""
        return (bytes(self._grammars.text[-_MOST_HELD:]) + text).rstrip().endswith(self.marks.value_closes)

    def _repeats_key(self, text: bytes, keys: Sequence[str]) -> bool:
        found = self.marks.whole_key.search(text)
        if not found or not self._closing_after(before := text[: found.start()]):
            return False
        if self.marks.tagged or not re.search(rb'"\s*:', found[0]):
            return self.marks.flat and found["name"].decode(errors="replace") in keys
        return b"}" not in before and found["name"] in self._json_keys.within(self._grammars.text)

    def _closing_after(self, before: bytes) -> bytes | None:
        """`before` and the end of its object, if a member ends there and no key is missing."""
        in_value = (
            not self._is_closed(before) if self.marks.tagged else self._grammars.accepts(before + ANY_TEXT)
        )
        if in_value:
            return None
        return next(filter(self._grammars.accepts, (before + end for end in self.marks.object_closes)), None)

    def _markup_instead(self, held: bytes, text: bytes) -> Detour | None:
        """A raw string can hold any text, so a mask would let the model go on in one that it has closed."""
        tail = self.marks.markup_tail.search(held) if held.strip() else self.marks.markup_tail.search(text)
        if not (self.marks.tagged and tail and tail[0].strip()):
            return None
        value = text[: tail.end() - len(tail[0].lstrip())]
        ways = [value + markup for markup in self.marks.after_value if self._grammars.accepts(value + markup)]
        if not ways:  # The value is not valid yet. What the model began of its closing tag is no part of it.
            return Detour(held[: tail.start()]) if self._grammars.accepts(value + ANY_TEXT) else None
        nearest = max(ways, key=lambda way: len(commonprefix([way, text])))
        return None if held.startswith(nearest) else _from(held, nearest)

    def _towards_the_end(self, staying: Detour) -> Detour:
        """The model has finished, so whatever it is made to write is invented: as little as possible."""
        held, marks = staying.kept, self.marks
        if markup := self._markup_instead(held, held):
            return markup
        in_string = self._grammars.accepts(held + ANY_TEXT)
        closes = marks.after_value if marks.tagged else marks.value_closes
        for close in closes if in_string else (*marks.object_closes, b"]", *marks.stops):
            if self._grammars.accepts(held + close):
                return Detour(held, close)
        return staying


def _from(held: bytes, way: bytes) -> Detour:
    kept = way[: len(commonprefix([held, way]))]
    return Detour(kept, way[len(kept) :])
