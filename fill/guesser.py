"""Picks among the sources' spans, turns them into tokens with odds, and learns from what the model wrote."""

from bisect import bisect_right
from collections.abc import Hashable, Sequence

from mlx_fill.fill.calls import CallSource
from mlx_fill.fill.corpus import BREAK, Corpus
from mlx_fill.fill.guess import Appetite, Ended, Guess, Source, Span
from mlx_fill.fill.odds import Odds
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.events import Event, Position

MAX_WIDTH = 64
_DEPTHS = (1, 8, 12, 16, 24, 48, 96)  # Bytes; odds are kept for each range between these.
_COPY_PRIORS = (0.1, 0.15, 0.3, 0.45, 0.6, 0.8, 0.93, 0.97)
_TOKEN_BYTES = 5  # A little more than most text has.
_CONTEXT_TOKENS = 2  # Written tokens that go through the tokenizer with a guess.


class Guesser:
    def __init__(
        self,
        vocabulary: Vocabulary,
        odds: Odds,
        copiers: Sequence[Source],
        calls: CallSource | None,
        history: Corpus,
    ) -> None:
        self._vocabulary = vocabulary
        self._odds = odds
        self._history = history
        self._sources = [*copiers, calls] if calls else copiers
        self.calls = calls
        self.written = bytearray()
        self._recent: list[bytes] = []
        self._spans: list[Span] = []
        self._offset = 0  # Bytes of the spans that have come true.

    def advance(self, token: int, events: Sequence[Event]) -> None:
        """The last spans are scored whether or not they were verified, so learning costs no width."""
        if self.calls:
            self.calls.learn(events)
        piece = self._vocabulary.pieces[token]
        self.written += piece
        self._recent = [*self._recent, piece][-_CONTEXT_TOKENS:]
        expected = b"".join([span.text for span in self._spans])[self._offset :]
        if expected:
            right = expected.startswith(piece)
            # A wrong token is held against the span in which it went wrong.
            agreed = next(
                (n for n, (a, b) in enumerate(zip(piece, expected, strict=False)) if a != b), len(piece) - 1
            )
            if right or not piece.startswith(expected):
                kind, _ = _kind(*self._locate(self._offset, self._offset + agreed + 1))
                self._odds.record(kind, right)
            self._offset += len(piece)
            if not right:
                self._spans = []

    def finish(self, events: Sequence[Event]) -> None:
        if self.calls:
            self.calls.learn(events)
        self._history.add(bytes(self.written) + BREAK)

    def propose(self, position: Position, ended: Ended | None, appetite: Appetite) -> Guess:
        if self.calls:
            self.calls.ended = ended
        best: list[Span] = []
        best_chance = -1.0
        for source in self._sources:
            spans = source.suggest(self.written, position)
            if spans and spans[-1].whole and self.calls:
                spans += self.calls.close_value(position)
            if spans := [span for span in spans if span.text]:
                # Between values, a copy of another call only seems to know how this one goes on.
                chance = self._odds.chance(*_kind(spans[0], 0)) + 0.2 * (
                    source is self.calls and not position.key
                )
                if chance > best_chance:
                    best, best_chance = spans, chance
        self._spans, self._offset = best, 0
        if best_chance < appetite.floor:
            return Guess()
        text = b"".join([span.text for span in best])
        # Tokenising is most of the cost, so a copy that is not yet sure gets only a few tokens.
        unsure = best_chance < 0.7 and not best[0].prior
        room = _TOKEN_BYTES * min(appetite.tokens + 1, 8 if unsure else MAX_WIDTH)
        tokens = self._vocabulary.encode_after(
            b"".join(self._recent), text[:room].decode(errors="ignore").encode()
        )
        if len(text) > room:
            tokens = tokens[:-1]
        return self._grade(tokens[: appetite.tokens])

    def _grade(self, tokens: list[int]) -> Guess:
        chances, sources, start = [], [], 0
        pieces, eos = self._vocabulary.pieces, self._vocabulary.eos
        level_end = span_end = 0  # Odds change only past one of these.
        for token in tokens:
            if token in eos:  # Sampling it needs no pass over it.
                break
            end = start + len(pieces[token])
            if start >= level_end or end > span_end:
                span, offset = self._locate(start, end)
                chance, depth = self._odds.chance(*_kind(span, offset)), span.depth + max(offset, 0)
                span_end = start - offset + len(span.text)
                level_end = next((start + edge - depth for edge in _DEPTHS if edge > depth), span_end)
            chances.append(chance)
            sources.append(span.source)
            start = end
        return Guess(tokens[: len(chances)], chances, sources)

    def _locate(self, start: int, end: int) -> tuple[Span, int]:
        """The span that a token's last byte falls in, and where in it the token starts (or before it)."""
        for span in self._spans:
            if end <= len(span.text):
                break
            start, end = start - len(span.text), end - len(span.text)
        return span, start


def _kind(span: Span, offset: int) -> tuple[Hashable, float]:
    level = bisect_right(_DEPTHS, span.depth + max(offset, 0))
    return (span.kind, level), max(_COPY_PRIORS[level], span.prior, span.onward if level else 0)
