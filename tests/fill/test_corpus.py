from hypothesis import given
from hypothesis import strategies as st

from mlx_fill.fill.sources.corpus import BREAK, LONGEST, ORDERS, Corpus, Ending

TOKENS = st.lists(st.integers(0, 2), max_size=60)


def places_by_search(corpus, ending, order):
    tokens, wanted = corpus.tokens.tolist(), ending.tokens[-order:].tolist()
    return [at for at in reversed(range(LONGEST, corpus.end)) if tokens[at - order : at] == wanted]


@given(st.lists(TOKENS, max_size=5), TOKENS)
def test_the_places_of_an_ending_are_those_that_a_search_finds(passages, probe):
    corpus, ending = Corpus(1 << 16), Ending().then(probe)
    for passage in passages:
        corpus.add([*passage, BREAK], "echo")
    for level, order in enumerate(ORDERS):
        found = corpus.places(ending, level, 8)
        assert found == places_by_search(corpus, ending, order)[:8]
        for place in found:
            length = corpus.match(ending, place)
            assert corpus.tokens[place - length : place].tolist() == ending.tokens[-length:].tolist()
            assert corpus.tokens[place - length - 1] != ending.tokens[-length - 1]


@given(st.lists(st.integers(0, 40), max_size=200), TOKENS)
def test_a_place_is_real_even_in_a_full_corpus_whose_hashes_collide(tokens, probe):
    corpus, ending = Corpus(16), Ending().then(probe)
    corpus.add(tokens, "echo")
    assert corpus.room == max(16 - len(tokens), 0)
    for level, order in enumerate(ORDERS):
        assert set(corpus.places(ending, level, 8)) <= set(places_by_search(corpus, ending, order))


@given(TOKENS)
def test_appending_token_by_token_equals_adding_at_once(tokens):
    corpus, ending = Corpus(1 << 16), Ending()
    corpus.add([7, BREAK], "prediction")
    corpus.add([], "echo")
    for token in tokens:
        corpus.append(token, ending)
        ending = ending.then([token])
    again = corpus.grown(1 << 17)
    for level in range(len(ORDERS)):
        assert corpus.places(ending, level, 8) == again.places(ending, level, 8)
    assert [again.source(LONGEST + at) for at in (1, 2)] == ["prediction", "echo"]
