"""Stop strings, matched on the model's text before any markup is read."""

from collections import deque
from collections.abc import Callable, Sequence

_FedText = tuple[str, bool]  # Text, and whether it is a control token.
# Whether a stop counts where the reader stands, given the text ahead and whether that is all there will be.
# None asks for more text.
StopTest = Callable[[str, str, bool], bool | None]

_AHEAD = 256  # More than any marker's length.


class Stops:
    """Passes on to `read` the text that is known to stand before any stop."""

    def __init__(
        self, stops: Sequence[str], keep: bool, read: Callable[[str, bool], None], counts: StopTest
    ) -> None:
        self.matched: str | None = None
        self.held = ""
        self._stops = sorted(filter(None, stops), key=len)
        self._keep = keep
        self._read = read
        self._counts = counts
        self._pieces: deque[_FedText] = deque()
        self._cleared = 0  # No stop that counts begins in this much of the held text.

    def feed(self, text: str, special: bool, last: bool = False) -> None:
        self.held += text
        self._pieces.append((text, special))
        while True:
            hits = [(at, stop) for stop in self._stops if (at := self.held.find(stop, self._cleared)) >= 0]
            # A stop that began earlier wins, even if it will end later.
            waiting = len(self.held) if last else min(map(self._unfinished, self._stops))
            if not hits or min(hits)[0] > waiting:
                self._release(waiting, split_tokens=False)
                return
            start, stop = min(hits)
            start -= self._release(start, split_tokens=False)
            counts = self._counts(stop, self.held[:_AHEAD], last)
            if counts is None:
                return
            if counts:
                self.matched = stop
                self._release(start + len(stop) if self._keep else start, split_tokens=True)
                return
            self._cleared = start + 1

    def _unfinished(self, stop: str) -> int:
        """Where the held text's ending could begin `stop`."""
        start = self.held.find(stop[0], max(len(self.held) - len(stop) + 1, self._cleared))
        while start >= 0 and not stop.startswith(self.held[start:]):
            start = self.held.find(stop[0], start + 1)
        return start if start >= 0 else len(self.held)

    def _release(self, count: int, split_tokens: bool) -> int:
        """Gives the number of characters released, which is less where `count` ends in a control token."""
        left = count
        while self._pieces and len(self._pieces[0][0]) <= left:
            text, special = self._pieces.popleft()
            self._read(text, special)
            left -= len(text)
        if left and (split_tokens or not self._pieces[0][1]):
            text, _ = self._pieces.popleft()
            self._pieces.appendleft((text[left:], False))
            self._read(text[:left], False)
            left = 0
        released = count - left
        self.held, self._cleared = self.held[released:], max(self._cleared - released, 0)
        return released
