"""Decides how many guessed tokens a pass is worth."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from mlx_fill.configs.curves import Curve, cost_of
from mlx_fill.fill.guess import Appetite, Guess

_HOPELESS = 0.02
_MARGIN = 1.02  # A guess also gives up pipelining and costs time on the host.


def appetite(curve: Curve, sequences: int) -> Appetite:
    step = cost_of(curve, sequences)
    rates = [
        (cost / step - 1) * sequences / (width - sequences) for width, cost in curve if width > sequences
    ]
    cheapest = min(curve, key=lambda point: point[1] / point[0])[0]
    return Appetite(min(max(min(rates, default=1.0), 0.05), 0.9), cheapest - 1)


def cheapest_width(known_tokens: int, curve: Curve) -> int:
    """The width of the passes that feed these known tokens soonest."""

    def cost(width: int) -> float:
        passes, rest = divmod(known_tokens, width)
        return passes * cost_of(curve, width) + (cost_of(curve, rest) if rest else 0)

    return min([known_tokens, *(width for width, _ in curve if width < known_tokens)], key=cost)


def choose_widths(
    guesses: Sequence[Guess], known_tokens: int, curve: Curve, drafted: float = 0.0
) -> list[int]:
    """How much of each sequence's guess to verify, for the most expected tokens in a unit of time.

    The pass also carries `known_tokens`. They are paid for anyway, so only the cost beyond them counts.
    `drafted` is the price of drafts that are already made, which a wider pass spreads over more tokens.
    """
    offers = [(chance, n) for n, guess in enumerate(guesses) for chance in accumulate(guess.chances, mul)]
    offers.sort(reverse=True)
    corners = {width - known_tokens for width, _ in curve} | {len(offers)}
    step, single = cost_of(curve, len(guesses)), cost_of(curve, 1)
    sunk = cost_of(curve, known_tokens) - step
    expected, making = float(len(guesses)), drafted * single
    best_rate, best_count = _MARGIN * expected / (step + making), 0
    for count, (chance, number) in enumerate(offers, 1):
        expected += chance
        making += guesses[number].price * single
        if chance < _HOPELESS:
            break
        if count > 12 and count % 4 and count not in corners:  # Among wide passes the rate changes slowly.
            continue
        rate = expected / (cost_of(curve, known_tokens + count) - sunk + making)
        if rate > best_rate:
            best_rate, best_count = rate, count
    widths = [0] * len(guesses)
    for _, number in offers[:best_count]:
        widths[number] += 1
    return widths
