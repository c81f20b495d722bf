from hypothesis import given
from hypothesis import strategies as st

from mlx_fill.fill.corpus import Corpus


@given(st.lists(st.binary(min_size=1, max_size=300), max_size=12), st.binary(min_size=1, max_size=40))
def test_a_match_is_always_real_even_after_the_text_has_started_over(passages, probe):
    corpus = Corpus(500)
    for passage in passages:
        corpus.add(passage)
    for written in (probe, *(passage[:-1] for passage in passages)):
        place, length = corpus.find(bytearray(written))
        assert corpus.text[place - length : place] == written[len(written) - length :]


def test_the_longest_match_wins_over_the_latest():
    corpus = Corpus(10_000)
    corpus.add(b"the quick brown fox jumps over A. ")
    corpus.add(b"a cat jumps over B.")
    place, _ = corpus.find(bytearray(b"quick brown fox jumps over "))
    assert corpus.text[place : place + 1] == b"A"


def test_a_passage_is_new_only_once():
    corpus = Corpus(100)
    assert [corpus.is_new(passage) for passage in "aba"] == [True, True, False]
