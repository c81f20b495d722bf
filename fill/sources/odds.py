"""How often each kind of guess has been right."""

from collections.abc import Hashable

_PRIOR_WEIGHT = 4.0
_FADE = 1 - 1 / 500  # About this many outcomes are remembered.


class Odds:
    """Kinds come from a fixed set, never from a request's text, so the table is bounded."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[float, float]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        right, total = self._seen.get(kind, (0.0, 0.0))
        return (right + prior * _PRIOR_WEIGHT) / (total + _PRIOR_WEIGHT)

    def record(self, kind: Hashable, was_right: bool) -> None:
        right, total = self._seen.get(kind, (0.0, 0.0))
        self._seen[kind] = (right * _FADE + was_right, total * _FADE + 1)
