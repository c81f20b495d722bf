"""A drafter's tokens and copied text make one guess."""

from mlx_fill.fill.guess import Context, Draft, Guess
from mlx_fill.fill.sources.guessers import Guessers
from mlx_fill.fill.sources.joining import Joiner
from mlx_fill.fill.sources.odds import Odds
from tests.support.tiny import tiny_card


def drafted(*tokens):
    return Draft(tokens, [0.5] * len(tokens), "head")


def copied(tokens, chance):
    return Guess(tokens, [chance] * len(tokens), ["history"] * len(tokens))


def test_a_draft_that_agrees_with_a_copy_raises_its_odds_and_the_copy_goes_on():
    guess = Joiner(Odds(), None).join(drafted(1), copied([1, 2, 3], 0.6))
    assert guess.tokens == [1, 2, 3]
    assert guess.chances[0] > 0.9 > guess.chances[1]


def test_a_copy_is_looked_up_after_the_drafted_token():
    vocabulary, text = tiny_card().vocabulary(), "the pattern string has flags and groups"
    first, *rest = vocabulary.encode(text)
    guess = Guessers(vocabulary).start(Context([text]), None, None).joiner.join(drafted(first), Guess())
    assert guess.tokens == [first, *rest]
    assert guess.sources == ["head", *["echo"] * len(rest)]


def test_disputes_go_to_the_side_that_has_been_winning_them():
    for winner in (1, 2):
        joiner = Joiner(Odds(), None)
        for _ in range(30):
            guess = joiner.join(drafted(1), copied([2], 0.7))
            joiner.advance(winner)
        assert guess.tokens == [winner]


def test_acceptance_is_learned_by_depth_even_for_tokens_that_no_pass_checked():
    joiner = Joiner(Odds(), None)
    for _ in range(50):
        joiner.join(drafted(1, 2), Guess())
        joiner.advance(1)
        joiner.advance(9)
    first, second, third = joiner.outlook(3)
    assert first > 0.95 and second < 0.1 and third == second
