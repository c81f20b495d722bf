"""What a pass costs by its width, at each length of context: given, or learned from the passes that run."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

from mlx_fill.configs.curves import DRAFT_PRICE, Curve, cost_of

# 33 is its own point because Metal's matrix kernels work in tiles of 32 rows.
WIDTHS = (1, 2, 4, 8, 16, 32, 33, 64)
_LARGE_MISS = 1.4  # A timing that is this many times off replaces the old one, and is not averaged in.
_CLIFF = 5.0  # A pass that is this many times too slow is believed at once.
_MOST_CHANGE = 2.0  # From one timing of a width that was timed before, since it may be a hiccup.
_SMOOTHING = 0.25
_TRIAL_SHARE = 0.01  # Of the time, for finding out whether a width has become cheap.
_STEPS_BEFORE_CHECK = 32
_TRIAL_PASSES = 8  # For which a width stays on trial, if no pass takes it.


class Costs(Protocol):
    def curve(self, context: int) -> Curve: ...

    def observe(self, width: int, context: int, seconds: float) -> None: ...

    def draft_price(self, seconds: float, context: int) -> float:
        """In single steps, of a drafted token that took this long."""


class FixedCosts:
    def __init__(self, curve: Curve) -> None:
        self._curve = curve

    def curve(self, context: int) -> Curve:
        return self._curve

    def observe(self, width: int, context: int, seconds: float) -> None:
        """A given curve does not follow this machine."""

    def draft_price(self, seconds: float, context: int) -> float:
        return DRAFT_PRICE


class MeasuredCosts:
    """Attention makes width dearer in a long context, so each twofold range of context has its own curve."""

    def __init__(self, seconds: Sequence[float]) -> None:
        """`seconds` holds a first timing for each of `WIDTHS`."""
        # Noise only ever slows a pass, and a wider one is never cheaper.
        self._curves = {0: _LearnedCurve(list(accumulate(reversed(seconds), min))[::-1])}

    def curve(self, context: int) -> Curve:
        return self._nearest(_range_of(context)).offered

    def observe(self, width: int, context: int, seconds: float) -> None:
        if width <= WIDTHS[-1]:
            own = _range_of(context)
            if own not in self._curves:
                self._curves[own] = _LearnedCurve(list(self._nearest(own).seconds))
            self._curves[own].observe(width, seconds)

    def draft_price(self, seconds: float, context: int) -> float:
        return seconds / cost_of(self.curve(context), 1)

    def _nearest(self, wanted: int) -> "_LearnedCurve":
        return self._curves[min(self._curves, key=lambda known: abs(known - wanted))]


class _LearnedCurve:
    """A width that looks dear is not chosen, and so never timed again. So now and then one is put on trial:
    it is offered at the price of the next narrower one. What trials lose is held to a share of the time.
    """

    def __init__(self, seconds: list[float]) -> None:
        self.seconds = seconds
        self._passes = 0
        self._tried = [0] * len(WIDTHS)  # The pass at which each point was last timed or put on trial.
        self._untimed = set(range(len(WIDTHS)))  # These points are only taken over from elsewhere.
        self._credit_seconds = 0.0
        self._trial: int | None = None
        self._doubted: int | None = (
            None  # The point of a slow timing that is neither confirmed nor disproved.
        )
        self.offered = self._with_trial(None)

    def observe(self, width: int, seconds: float) -> None:
        believed, offered = cost_of(self._with_trial(None), width), cost_of(self.offered, width)
        above = bisect_left(WIDTHS, width)
        nearness = (width - WIDTHS[above - 1]) / (WIDTHS[above] - WIDTHS[above - 1]) if above else 1.0
        weights = {above: nearness, above - 1: 1 - nearness} if nearness < 1 else {above: 1.0}
        if self._set_aside(above, seconds / believed):
            return
        self._learn(weights, seconds / believed)

        self._passes += 1
        self._credit_seconds = min(self._credit_seconds + _TRIAL_SHARE * seconds, 0.0)
        learned = cost_of(self._with_trial(None), width)
        was_trial = self._trial in weights
        confirmed_dear = was_trial and learned > believed / _LARGE_MISS**0.5
        if width > 1 and learned >= believed * _CLIFF:
            # It may have been a stall, such as for weights that were paged out, so a trial soon checks it.
            self._credit_seconds -= _TRIAL_SHARE * _STEPS_BEFORE_CHECK * self.seconds[0]
        elif width > 1 and (confirmed_dear or learned > believed * _LARGE_MISS):
            self._credit_seconds -= max(learned - offered, 0.0)
        for point in weights:
            self._tried[point] = self._passes
        if self._trial is None or was_trial or self._passes - self._tried[self._trial] >= _TRIAL_PASSES:
            self._trial = self._next_trial()
        self.offered = self._with_trial(self._trial)

    def _set_aside(self, point: int, ratio: float) -> bool:
        """A wide pass that is much too slow is believed only the second time, since believing
        it stops all guessing, and with that the timings that could put it right.
        """
        is_slow = point > 0 and ratio >= _LARGE_MISS
        if self._doubted is None:
            self._doubted = point if is_slow and ratio < _CLIFF else None
            return self._doubted is not None
        if is_slow or point >= self._doubted:
            self._doubted = None
        return False

    def _learn(self, weights: dict[int, float], ratio: float) -> None:
        known, first_timing = self.seconds, not self._untimed.isdisjoint(weights)
        rising = list(accumulate(known, max))
        self._untimed -= weights.keys()
        is_large = not 1 / _LARGE_MISS < ratio < _LARGE_MISS
        if not first_timing:
            ratio = min(ratio, _MOST_CHANGE)
        # What made this width dearer, such as a longer context, has probably made the untimed ones so too.
        # Small misses are noise, and would add up.
        for point in self._untimed - {0} if first_timing and ratio >= _LARGE_MISS else ():
            known[point] = known[point] + known[0] * (ratio - 1) if 0 in weights else known[point] * ratio
        if ratio <= 1 / _CLIFF:  # What we believed came from a stall, which raised the wider ones too.
            for wider in range(max(weights) + 1, len(WIDTHS)):
                if known[wider] >= rising[max(weights)]:
                    known[wider] *= ratio
        for point, weight in weights.items():
            known[point] = rising[point] * ratio ** (1 if is_large or first_timing else _SMOOTHING * weight)
        for narrower in range(min(weights)):
            known[narrower] = min(known[narrower], known[min(weights)])

    def _next_trial(self) -> int | None:
        if self._credit_seconds < 0:
            return None
        point = min(range(1, len(WIDTHS)), key=self._tried.__getitem__)
        self._tried[point] = self._passes
        return point

    def _with_trial(self, trial: int | None) -> Curve:
        seconds = [0.0 if point == trial else known for point, known in enumerate(self.seconds)]
        return list(zip(WIDTHS, accumulate(seconds, max), strict=True))


def _range_of(context: int) -> int:
    return (context // 1024).bit_length()
