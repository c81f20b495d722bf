"""Asks a reply's sources for offers, turns the best into tokens, and tells them what the model wrote."""

import logging
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from mlx_fill.fill.guess import Appetite, Ended, Guess, Source
from mlx_fill.fill.sources.calls import CallSource
from mlx_fill.fill.sources.counts import Counts
from mlx_fill.fill.sources.joining import Joiner
from mlx_fill.fill.sources.odds import Odds
from mlx_fill.fill.sources.offer import Offer
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.events import Event, Position

logger = logging.getLogger(__name__)

MAX_WIDTH = 64
DROPPED = "Guesses from %s failed, so this reply goes on without them."
_TOKEN_BYTES = 5  # A little more than most text has.
_CONTEXT_TOKENS = 2  # Written tokens that go through the tokenizer with a guess.
_LUCK_TOKENS = 20  # How far back a reply's luck reaches.
_LUCK_GRADES = 4


class Guesser:
    """Guesses are optional, so a source that raises is dropped, and the reply goes on without it."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        odds: Odds,
        copiers: Sequence[Source],
        calls: CallSource | None,
        counts: Counts | None = None,
    ) -> None:
        """`counts` is the copier, if any, that can also go on after a drafter's tokens."""
        self.joiner = Joiner(odds, counts)
        self._vocabulary = vocabulary
        self._odds = odds
        self._sources = [*copiers, calls] if calls else copiers
        self._calls = calls
        self._written = bytearray()
        self._recent: list[bytes] = []
        self._fresh: list[Offer] = []  # Made for the next token.
        self._holding: dict[Source, Offer] = {}  # Each source's latest offer that has been right so far.
        self._luck = 0.5  # The share of the latest tokens that some source expected.

    def advance(self, token: int, events: Sequence[Event]) -> None:
        """Offers are scored whether or not they were verified, so learning costs no width."""
        piece = self._vocabulary.pieces[token]
        self._written += piece
        self.joiner.advance(token)
        self._recent = [*self._recent, piece][-_CONTEXT_TOKENS:]
        if offers := [*self._holding.values(), *self._fresh]:
            right = [offer for offer in offers if offer.score(token, piece)]
            self._fresh, self._holding = [], {offer.source: offer for offer in right if not offer.spent}
            self._luck += (bool(right) - self._luck) / _LUCK_TOKENS
        for source in self._sources:
            try:
                source.advance(token, events)
            except Exception:
                self._drop(source)

    def finish(self, events: Sequence[Event]) -> None:
        for source in self._sources:
            try:
                source.finish(events)
            except Exception:
                self._drop(source)

    def propose(self, position: Position, ended: Ended | None, appetite: Appetite) -> Guess:
        if self._calls:
            self._calls.ended = ended
        offers = self._fresh = [offer for source in self._sources if (offer := self._ask(source, position))]
        if len(offers) > 1:
            _weigh(offers)
        if not offers or offers[0].chance < appetite.floor:
            return Guess()
        # Where a likely offer has others beside it that begin alike, one of them may know more of the rest.
        alike = [other for other in offers if other.agrees_with(offers[0])] if offers[0].chance > 0.5 else []
        chosen = [offer for offer in alike if offer.spans[0].leads] or alike or offers[:1]
        guesses = [self._guess(offer, appetite.tokens) for offer in chosen]
        return max(guesses, key=_expected_tokens) if len(guesses) > 1 else guesses[0]

    def _ask(self, source: Source, position: Position) -> Offer | None:
        try:
            spans = source.suggest(self._written, position)
        except Exception:
            self._drop(source)
            return None
        if spans and spans[-1].whole and self._calls:
            try:
                spans += self._calls.close_value(position)
            except Exception:
                self._drop(self._calls)
        spans = [span for span in spans if span.text]
        luck = min(int(self._luck * _LUCK_GRADES), _LUCK_GRADES - 1)
        return Offer(source, spans, self._odds, luck) if spans else None

    def _guess(self, offer: Offer, wanted: int) -> Guess:
        try:
            tokens = offer.spans[-1].tokens or self._tokenise(offer, wanted)
        except Exception:
            self._drop(offer.source)
            return Guess()
        return offer.grade(tokens[:wanted], self._vocabulary)

    def _tokenise(self, offer: Offer, wanted: int) -> Sequence[int]:
        # Tokenising is most of the cost, so a copy that is not yet sure gets only a few tokens.
        unsure = offer.chance < 0.7 and not any(span.prior for span in offer.spans)
        room = _TOKEN_BYTES * min(wanted + 1, 8 if unsure else MAX_WIDTH)
        text = offer.text[:room].decode(errors="ignore").encode()
        tokens = self._vocabulary.encode_after(b"".join(self._recent), text)
        return tokens[:-1] if len(offer.text) > room else tokens

    def _drop(self, source: Source) -> None:
        logger.exception(DROPPED, type(source).__name__)
        self._sources = [other for other in self._sources if other is not source]
        if source is self._calls:
            self._calls = None


def _weigh(offers: list[Offer]) -> None:
    """Weighs each against the likeliest of the others, and sorts them, the likeliest first."""
    offers.sort(key=lambda offer: -offer.chance)
    first, second = ((offer, offer.chance) for offer in offers[:2])
    for offer in offers:
        offer.weigh_against(*(second if offer is offers[0] else first))
    offers.sort(key=lambda offer: -offer.chance)


def _expected_tokens(guess: Guess) -> float:
    return float(sum(accumulate(guess.chances, mul)))
