"""How often each kind of guess has been right."""

from collections.abc import Hashable

_PRIOR_WEIGHT = 4.0
_MEMORY = 200.0  # Outcomes; older ones fade.


class Odds:
    """A reply's odds start from the server's, and soon show whether this reply is one that copies."""

    def __init__(self, wider: "Odds | None" = None) -> None:
        self._wider = wider
        self._seen: dict[Hashable, tuple[float, float]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        weight = _PRIOR_WEIGHT
        if self._wider:
            prior = self._wider.chance(kind, prior)
            weight /= max(1 - prior, 0.1)  # One miss says little about a kind that rarely misses.
        right, total = self._seen.get(kind, (0.0, 0.0))
        return (right + prior * weight) / (total + weight)

    def record(self, kind: Hashable, was_right: bool) -> None:
        right, total = self._seen.get(kind, (0.0, 0.0))
        fade = 1 - 1 / _MEMORY
        self._seen[kind] = (right * fade + was_right, total * fade + 1)
        if self._wider:
            self._wider.record(kind, was_right)
