"""The planner on simulated machines whose costs it has to learn. The costs are made up, in milliseconds."""

import random

import pytest

from mlx_fill.configs.curves import MAC_CURVES, cost_of
from mlx_fill.fill.costs import WIDTHS, FixedCosts, MeasuredCosts
from mlx_fill.fill.guess import Guess
from mlx_fill.fill.planner import cheapest_width, choose_widths

TOKENS = 6000


def weights(width):
    return 20 * cost_of(MAC_CURVES["m4-pro"], width)


def mla(width, context):
    """Any pass of more than one token expands the whole context."""
    return weights(width) + context / 1000 * (0.25 if width == 1 else 30 + 0.1 * width)


def hybrid(width, context):
    """Attention in a quarter of the layers, which is unfused above 8 tokens."""
    return weights(width) + context / 1000 * (0.1 + 0.02 * width if width <= 8 else 1.5 + 0.05 * width)


def dense(width, context):
    return weights(width) + context / 1000 * (0.6 + 0.15 * width)


def milliseconds(costs, machine, context, tokens=TOKENS):
    """Writes prose with weak guesses, copies with strong ones, and runs of known markup."""
    text, noise = random.Random(0), random.Random(1)
    kinds = [kind for _ in range(tokens // 100 + 1) for kind in [0.3] * 60 + [0.97] * 32 + [None] * 8]
    right = [text.random() < (chance or 1) for chance in kinds]
    spent, at = 0.0, 0
    while at < tokens:
        curve = costs.curve(context)
        if kinds[at] is None:
            width = gain = cheapest_width(100 - at % 100, curve)
        else:
            [guessed] = choose_widths([Guess([0] * 63, [kinds[at]] * 63)], 1, curve)
            held = [*right[at : at + guessed], False].index(False)
            width, gain = 1 + guessed, 1 + held
        cost = machine(width, context)
        costs.observe(width, context, cost * noise.uniform(0.95, 1.08))
        spent, at = spent + cost, at + gain
    return spent


def knowing(machine, context):
    return FixedCosts([(width, machine(width, context)) for width in sorted({*WIDTHS, 9, 13})])


@pytest.mark.parametrize("context", [1_000, 16_000, 60_000])
@pytest.mark.parametrize("machine", [mla, hybrid, dense])
def test_fill_never_loses_and_comes_near_a_planner_that_knows_the_curve(machine, context):
    spent = milliseconds(MeasuredCosts([machine(width, 0) for width in WIDTHS]), machine, context)
    plain, best = TOKENS * machine(1, context), milliseconds(knowing(machine, context), machine, context)
    print(f"{machine.__name__} at {context}: {plain / spent:.3f}x plain, {best / spent:.3f}x the best")
    assert plain / spent >= 0.97
    assert spent <= 1.1 * best


@pytest.mark.parametrize("slowed", [WIDTHS[1:], WIDTHS[3:], WIDTHS[:1]])
def test_a_noisy_start_is_soon_forgotten(slowed):
    costs = MeasuredCosts([dense(width, 0) * (5 if width in slowed else 1) for width in WIDTHS])
    milliseconds(costs, dense, 500, tokens=500)
    assert milliseconds(costs, dense, 500, 1000) <= 1.1 * milliseconds(knowing(dense, 500), dense, 500, 1000)


def test_one_dear_pass_raises_the_wider_ones_at_once_and_leaves_short_contexts_alone():
    costs = MeasuredCosts([weights(width) for width in WIDTHS])
    costs.observe(1, 500, weights(1))
    costs.observe(2, 30_000, 1000)
    assert cost_of(costs.curve(30_000), 32) >= 1000
    assert cost_of(costs.curve(500), 32) == weights(32)


def test_one_slow_pass_changes_nothing_and_two_are_believed():
    costs = MeasuredCosts([1 + width / 20 for width in WIDTHS])
    before = cost_of(costs.curve(0), 4)
    costs.observe(4, 0, 3.6)
    assert cost_of(costs.curve(0), 4) == before
    costs.observe(4, 0, 3.6)
    assert cost_of(costs.curve(0), 4) > 2 * before


@pytest.mark.parametrize("steps_lost", [10, 50, 500])
@pytest.mark.parametrize("width", [2, 12, 40])
def test_one_stalled_pass_is_soon_forgotten(width, steps_lost):
    """As when the system has paged the weights out, or builds a kernel for a new shape."""
    costs = MeasuredCosts([dense(each, 0) for each in WIDTHS])
    costs.observe(width, 500, dense(width, 500) * steps_lost)
    milliseconds(costs, dense, 500, tokens=300)
    assert milliseconds(costs, dense, 500, 1000) <= 1.1 * milliseconds(knowing(dense, 500), dense, 500, 1000)
