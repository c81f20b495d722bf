from hypothesis import given
from hypothesis import strategies as st

from mlx_fill.server.engine.encoders.batches import PASS_TOKENS, group_by_length


@given(st.lists(st.integers(1, 60) | st.integers(1, 2 * PASS_TOKENS), max_size=200))
def test_every_text_is_in_one_small_pass_with_little_padding(lengths):
    groups = list(group_by_length(lengths))
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for group in groups:
        padded = len(group) * max(lengths[index] for index in group)
        assert padded <= PASS_TOKENS or len(group) == 1
        assert sum(lengths[index] for index in group) >= 0.75 * padded


def test_texts_of_one_length_fill_their_passes():
    assert [len(group) for group in group_by_length([PASS_TOKENS // 4] * 9)] == [4, 4, 1]
