"""What one source expects to come next: priced by the odds, and scored against what the model writes."""

from bisect import bisect_right
from collections.abc import Hashable, Sequence

from mlx_fill.fill.guess import Guess, Source, Span
from mlx_fill.fill.sources.odds import Odds
from mlx_fill.fill.vocabulary import Vocabulary

_DEPTHS = (1, 8, 12, 16, 24, 36, 56, 96, 160, 250)  # Bytes; odds are kept for each range between these.
_COPY_PRIORS = (0.1, 0.15, 0.3, 0.45, 0.6, 0.8, 0.88, 0.94, 0.97, 0.97, 0.98)
_COMPARED_BYTES = 4  # About a token.
# A copy that is not yet sure is marked down, by this power of its chance. A narrow pass then wins the
# close calls, and the next step, which knows more, can still go wide.
_PATIENCE = 1.5
_SURE = 0.93
_HOPELESS = 0.02  # A run is cut where it is this unlikely to have held.


class Offer:
    def __init__(self, source: Source, spans: Sequence[Span], odds: Odds, luck: int) -> None:
        """`luck` is a grade of how well this reply has been guessed of late."""
        self.source = source
        self.spans = spans
        self.text = b"".join([span.text for span in spans])
        self._odds = odds
        self._luck = luck
        self.chance = odds.chance(*self._kind(spans[0], 0))  # Of its first token.
        self._contest: Hashable = None  # The kind of its first token, given what another source offers.
        self._bytes = self._tokens = 0  # That have come true.

    @property
    def spent(self) -> bool:
        return self._bytes >= len(self.text)

    def agrees_with(self, other: "Offer") -> bool:
        size = min(_COMPARED_BYTES, len(self.text), len(other.text))
        return self.text[:size] == other.text[:size]

    def weigh_against(self, rival: "Offer", rival_chance: float) -> None:
        """A source is right more often when another says the same, and less often when it does not."""
        agreed = self.agrees_with(rival)
        self._contest = (type(self.source), int(5 * self.chance), agreed, int(3 * rival_chance))
        self.chance = self._odds.chance(self._contest, self.chance)

    def grade(self, tokens: Sequence[int], vocabulary: Vocabulary) -> Guess:
        """`tokens` spell the start of the text."""
        chances: list[float] = []
        sources: list[str] = []
        pieces, eos = vocabulary.pieces, vocabulary.eos
        start, holds = 0, 1.0
        level_end = span_end = 0  # Odds change only past one of these.
        for token in tokens:
            if token in eos or holds < _HOPELESS:  # Sampling EOS needs no pass over it.
                break
            end = start + len(pieces[token])
            if start >= level_end or end > span_end:
                span, offset = self._locate(start, end)
                chance, depth = self._odds.chance(*self._kind(span, offset)), span.depth + max(offset, 0)
                if not (span.onward or span.leads) and chance < _SURE:
                    chance **= _PATIENCE
                span_end = start - offset + len(span.text)
                level = bisect_right(_DEPTHS, depth)
                level_end = start + _DEPTHS[level] - depth if level < len(_DEPTHS) else span_end
            chances.append(chance if chances else self.chance)
            sources.append(span.source)
            start, holds = end, holds * chances[-1]
        return Guess(tokens[: len(chances)], chances, sources)

    def score(self, token: int, piece: bytes) -> bool:
        """Tells the odds whether this token, the next that the model wrote, is the one expected."""
        start, expected = self._bytes, self.text[self._bytes : self._bytes + len(piece)]
        if known := self.spans[-1].tokens:
            right, agreed = known[self._tokens] == token, 0
        elif right := expected == piece:
            agreed = len(piece) - 1
        elif piece.startswith(expected):  # The token runs past the offer's end, which shows nothing.
            return False
        else:  # It is held against the span in which it went wrong.
            agreed = next(at for at, byte in enumerate(expected) if byte != piece[at])
        self._odds.record(self._kind(*self._locate(start, start + agreed + 1))[0], right)
        if self._contest and not self._tokens:
            self._odds.record(self._contest, right)
        self._bytes += len(piece)
        self._tokens += 1
        return right

    def _locate(self, start: int, end: int) -> tuple[Span, int]:
        """The span that a token's last byte falls in, and where in it the token starts (or before it)."""
        for span in self.spans:
            if end <= len(span.text):
                break
            start, end = start - len(span.text), end - len(span.text)
        return span, start

    def _kind(self, span: Span, offset: int) -> tuple[Hashable, float]:
        """With its prior."""
        level = bisect_right(_DEPTHS, span.depth + max(offset, 0))
        prior = max(_COPY_PRIORS[level], span.prior, span.onward if level else 0)
        return (span.kind, level, self._luck), prior
