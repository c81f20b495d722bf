"""The tokens that all requests together have written in each of the last seconds."""

from collections import deque

HISTORY_SECONDS = 180
_PRESENT_SECONDS = 2  # Whole ones, beside the one that has begun.


class Speedometer:
    def __init__(self, now: float) -> None:
        self._second = int(now)
        self._counts = deque([0] * (HISTORY_SECONDS + 1), HISTORY_SECONDS + 1)  # The last is `_second`'s.

    def add(self, tokens: int, now: float) -> None:
        self._advance(now)
        self._counts[-1] += tokens

    def present(self, now: float) -> float:
        self._advance(now)
        return sum(list(self._counts)[-_PRESENT_SECONDS - 1 :]) / (_PRESENT_SECONDS + now % 1)

    def history(self, now: float) -> list[int]:
        """Whole seconds, oldest first."""
        self._advance(now)
        return list(self._counts)[:-1]

    def _advance(self, now: float) -> None:
        self._counts.extend([0] * min(int(now) - self._second, len(self._counts)))
        self._second = int(now)
