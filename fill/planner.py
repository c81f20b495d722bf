"""Decides how many guessed tokens a pass is worth."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from mlx_fill.configs.curves import Curve, cost_of
from mlx_fill.fill.guess import Appetite, Guess

_HOPELESS = 0.02
# What a pass leaves of a guess is its less likely end, and needs a pass of its own. So a speed-up beyond
# this is not expected to last: later passes are taken to lose this share of the excess.
_LASTING_GAIN, _FADING = 2.0, 0.4
_SPLIT_MARGIN = 1.25  # A smaller gain from splitting a pass is more likely noise in the curve.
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

    narrow = min((width for width, _ in curve if width < known_tokens), key=cost, default=known_tokens)
    return narrow if _SPLIT_MARGIN * cost(narrow) < cost(known_tokens) else known_tokens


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
    options = [(0, _MARGIN * expected, step + making)]  # Each count of guesses, its tokens and its cost.
    for count, (chance, number) in enumerate(offers, 1):
        expected += chance
        making += guesses[number].price * single
        if chance < _HOPELESS:
            break
        if count <= 12 or count % 4 == 0 or count in corners:  # Among wide passes the rate changes slowly.
            options.append((count, expected, cost_of(curve, known_tokens + count) - sunk + making))
    rates = [tokens / cost for _, tokens, cost in options]
    later_rate = max(rates) - _FADING * max(max(rates) - _LASTING_GAIN * rates[0], 0.0)
    best_count, _, _ = max(options, key=lambda option: option[1] - later_rate * option[2])
    widths = [0] * len(guesses)
    for _, number in offers[:best_count]:
        widths[number] += 1
    return widths
