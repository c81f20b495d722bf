import pytest

from mlx_fill.configs.curves import MAC_CURVES
from mlx_fill.fill.guess import Guess
from mlx_fill.fill.planner import cheapest_width, choose_widths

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


def test_known_tokens_go_in_narrow_passes_where_width_is_dear():
    assert [cheapest_width(known, M4) for known in (1, 20, 33)] == [1, 20, 32]
    assert cheapest_width(5, ((1, 1.0), (2, 20.0), (64, 21.0))) == 1
