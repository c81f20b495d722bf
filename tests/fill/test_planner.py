import pytest

from mlx_fill.configs.curves import MAC_CURVES, cost_of
from mlx_fill.fill.guess import Guess
from mlx_fill.fill.planner import WIDTHS, MeasuredCosts, choose_widths

M2, M4 = MAC_CURVES["m2-pro"], MAC_CURVES["m4-pro"]


def guess(chance, width=63, price=0.0):
    return Guess([0] * width, [chance] * width, price=price)


@pytest.mark.parametrize("curve", [M2, M4])
def test_a_likely_run_stops_at_the_cliff(curve):
    assert choose_widths([guess(0.98)], 1, curve) == [31]


def test_a_coin_toss_pays_only_where_a_second_token_is_nearly_free():
    assert choose_widths([guess(0.5)], 1, M2) == [0]
    assert choose_widths([guess(0.5)], 1, M4) == [1]


def test_a_guess_rides_in_the_room_that_a_prompts_last_chunk_leaves():
    assert 0 < choose_widths([guess(0.5)], 20, M2)[0] <= 12


def test_sequences_share_one_pass_and_the_likelier_gets_more_of_it():
    sure, unsure = choose_widths([guess(0.98), guess(0.6)], 2, M4)
    assert sure > unsure and 2 + sure + unsure == 32


def test_a_guess_that_costs_as_much_to_make_as_to_decode_is_never_made():
    assert choose_widths([guess(0.9, 8, price=1.0)], 1, M4) == [0]


def test_the_measured_curve_follows_the_steps_and_keeps_long_contexts_apart():
    costs = MeasuredCosts([0.01] * len(WIDTHS))
    for _ in range(60):
        for width in WIDTHS:
            costs.observe(width, 100_000, 0.02 * width)
    assert cost_of(costs.curve(100_000), 16) == pytest.approx(0.32, rel=0.02)
    assert cost_of(costs.curve(100), 16) == 0.01
