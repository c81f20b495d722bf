"""The one scanner. Readers are generators over it, which yield when they need more text.

No step decides anything that later text could change, and so the split of the input never matters.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from mlx_fill.parsers.read.markers import Markers, Sighting

T = TypeVar("T")
# A piece of reading: it yields whenever it needs more text, and returns a T.
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


def discard(text: str) -> None:
    """The sink for text that is passed over."""


class Broken(Exception):
    """What was being read as a call is not one."""


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.truncated = False
        self.starved = False  # Whether a step wanted text that the truncation took away.
        self.floor = 0  # Text before this offset is the prompt's, and is not handed out again.
        self._past: list[str] = []
        self._base = 0  # The offset of `_text`: the length of `_past`.
        self._text = ""
        self._at = 0

    @classmethod
    def over(cls, text: str) -> "Scanner":
        """For a whole text. No step over it ever waits."""
        scan = cls()
        scan.feed(text)
        scan.end(truncated=False)
        return scan

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def feed(self, text: str) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
            self._base += self._at
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self, truncated: bool) -> None:
        self.ended, self.truncated = True, truncated

    def tell(self) -> int:
        return self._base + self._at

    def seek(self, offset: int) -> None:
        """Go to an offset that was reached before."""
        pieces = [self._text]
        while self._base > offset:
            pieces.append(self._past.pop())
            self._base -= len(pieces[-1])
        self._text = "".join(reversed(pieces))
        self._at = offset - self._base

    def since(self, offset: int) -> str:
        """The text that has been read from this offset on, less any of the prompt's."""
        here = self.tell()
        self.seek(min(max(offset, self.floor), here))
        start, self._at = self._at, here - self._base
        return self._text[start : self._at]

    def skip(self, text: str) -> None:
        """Pass over text that a step has found."""
        self._at += len(text)

    def skip_rest(self) -> None:
        self._at = len(self._text)

    def until(self, markers: Markers, sink: Sink) -> Reading[Sighting | None]:
        """Hand over text up to the next marker, and stop before it. None at the end of the input."""
        while True:
            match = (markers.whole if self.ended else markers.growing).search(self._text, self._at)
            self._hand(match.start() if match else len(self._text), sink)
            if match and match.lastgroup != "open":
                return markers.found(match)
            if self.ended:
                self.starved = self.truncated
                return None
            yield

    def peek(self, markers: Markers) -> Reading[Sighting | None]:
        """The marker that stands here, if any."""
        while markers:
            match = markers.growing.match(self._text, self._at)
            if self._at < len(self._text) and not (match and match.lastgroup == "open"):
                return markers.found(match) if match else None
            if self.ended:
                self.starved = self.truncated
                match = markers.whole.match(self._text, self._at)
                return markers.found(match) if match else None
            yield
        return None

    def take(self, markers: Markers) -> Reading[Sighting | None]:
        if found := (yield from self.peek(markers)):
            self._at += len(found.text)
        return found

    def run(self, characters: re.Pattern[str] = _SPACE, sink: Sink = discard) -> Reading[str]:
        """Hand over a run of `characters`. Gives the character after it, or "" at the end of the input."""
        while True:
            if match := characters.match(self._text, self._at):
                self._hand(match.end(), sink)
            if self._at < len(self._text):
                return self._text[self._at]
            if self.ended:
                self.starved = self.truncated
                return ""
            yield

    def finished(self) -> Reading[bool]:
        """Pass over whitespace, and tell whether the model chose to stop there."""
        return not (yield from self.run()) and not self.truncated

    def _hand(self, stop: int, sink: Sink) -> None:
        if stop > self._at:
            text = self._text[max(self._at, self.floor - self._base) : stop]
            self._at = stop
            sink(text)
