"""Stop strings, matched on the model's text before any markup is read."""

from collections import deque
from collections.abc import Sequence

Piece = tuple[str, bool]  # Text, and whether it is a control token.


class Stops:
    def __init__(self, stops: Sequence[str], keep: bool) -> None:
        self.matched: str | None = None
        self.held = ""
        self._stops = sorted(filter(None, stops), key=len)
        self._keep = keep
        self._pieces: deque[Piece] = deque()

    def feed(self, text: str, special: bool, last: bool = False) -> list[Piece]:
        """The text that is now known to stand before any stop."""
        self.held += text
        self._pieces.append((text, special))
        hits = [(self.held.find(stop), stop) for stop in self._stops if stop in self.held]
        # A stop that began earlier wins, even if it will end later.
        waiting = len(self.held) if last else min(map(self._unfinished, self._stops), default=len(self.held))
        if hits and (hit := min(hits))[0] <= waiting:
            start, self.matched = hit
            return self._release(start + len(self.matched) * self._keep, split_tokens=True)
        return self._release(waiting, split_tokens=False)

    def _unfinished(self, stop: str) -> int:
        """Where the held text's ending could begin `stop`."""
        start = self.held.find(stop[0], max(len(self.held) - len(stop) + 1, 0))
        while start >= 0 and not stop.startswith(self.held[start:]):
            start = self.held.find(stop[0], start + 1)
        return start if start >= 0 else len(self.held)

    def _release(self, count: int, split_tokens: bool) -> list[Piece]:
        released = []
        left = count
        while self._pieces and len(self._pieces[0][0]) <= left:
            released.append(self._pieces.popleft())
            left -= len(released[-1][0])
        if left and (split_tokens or not self._pieces[0][1]):
            text, _ = self._pieces.popleft()
            self._pieces.appendleft((text[left:], False))
            released.append((text[:left], False))
            left = 0
        self.held = self.held[count - left :]
        return released
