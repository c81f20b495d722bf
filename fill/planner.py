"""Decides how many guessed tokens a pass is worth."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Protocol

from mlx_fill.configs.curves import Curve, cost_of
from mlx_fill.fill.guess import Appetite, Guess

# 33 is its own point because Metal's matrix kernels work in tiles of 32 rows.
WIDTHS = (1, 2, 4, 8, 16, 32, 33, 64)
_HOPELESS = 0.02
_MARGIN = 1.02  # A guess also gives up pipelining and costs time on the host.


class Costs(Protocol):
    def curve(self, context: int) -> Curve: ...

    def observe(self, width: int, context: int, seconds: float) -> None: ...


class FixedCosts:
    def __init__(self, curve: Curve) -> None:
        self._curve = curve

    def curve(self, context: int) -> Curve:
        return self._curve

    def observe(self, width: int, context: int, seconds: float) -> None:
        """A given curve does not follow this machine."""


class MeasuredCosts:
    """This model's curve on this machine, kept up by every step.

    Attention makes width dearer in a long context, so each fourfold range of context has its own curve.
    """

    def __init__(self, seconds: Sequence[float]) -> None:
        """`seconds` holds a first timing for each of `WIDTHS`."""
        self._seconds = {0: list(seconds)}

    def curve(self, context: int) -> Curve:
        # A wider pass is never cheaper. This also lifts a width out of one unlucky timing.
        rising = list(accumulate(reversed(self._for(context)), min))[::-1]
        return list(zip(WIDTHS, rising, strict=True))

    def observe(self, width: int, context: int, seconds: float) -> None:
        if width > WIDTHS[-1]:
            return
        known = self._for(context)
        ratio = min(max(seconds / cost_of(list(zip(WIDTHS, known, strict=True)), width), 0.5), 2.0)
        above = next(at for at, point in enumerate(WIDTHS) if point >= width)
        nearness = (width - WIDTHS[above - 1]) / (WIDTHS[above] - WIDTHS[above - 1]) if above else 1.0
        known[above] *= ratio ** (0.25 * nearness)
        known[above - 1] *= ratio ** (0.25 * (1 - nearness))

    def _for(self, context: int) -> list[float]:
        level = (context // 512).bit_length() // 2
        if level not in self._seconds:
            self._seconds[level] = list(self._seconds[max(known for known in self._seconds if known < level)])
        return self._seconds[level]


def appetite(curve: Curve, sequences: int) -> Appetite:
    step = cost_of(curve, sequences)
    rates = [
        (cost / step - 1) * sequences / (width - sequences) for width, cost in curve if width > sequences
    ]
    cheapest = min(curve, key=lambda point: point[1] / point[0])[0]
    return Appetite(min(max(min(rates, default=1.0), 0.05), 0.9), cheapest - 1)


def choose_widths(guesses: Sequence[Guess], known_tokens: int, curve: Curve) -> list[int]:
    """How much of each sequence's guess to verify, for the most expected tokens in a unit of time.

    The pass also carries `known_tokens`. They are paid for anyway, so only the cost beyond them counts.
    """
    offers = [(chance, n) for n, guess in enumerate(guesses) for chance in accumulate(guess.chances, mul)]
    offers.sort(reverse=True)
    corners = {width - known_tokens for width, _ in curve} | {len(offers)}
    step, single = cost_of(curve, len(guesses)), cost_of(curve, 1)
    sunk = cost_of(curve, known_tokens) - step
    expected, making = float(len(guesses)), 0.0
    best_rate, best_count = _MARGIN * expected / step, 0
    for count, (chance, number) in enumerate(offers, 1):
        expected += chance
        making += guesses[number].price * single
        if chance < _HOPELESS:
            break
        if count > 4 and count % 4 and count not in corners:  # Between corners the rate changes slowly.
            continue
        rate = expected / (cost_of(curve, known_tokens + count) - sunk + making)
        if rate > best_rate:
            best_rate, best_count = rate, count
    widths = [0] * len(guesses)
    for _, number in offers[:best_count]:
        widths[number] += 1
    return widths
