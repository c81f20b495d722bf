"""Joins a drafter's tokens and copied text into one guess, and learns how far to trust each."""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from mlx_fill.fill.guess import Draft, Guess
from mlx_fill.fill.sources.counts import Counts
from mlx_fill.fill.sources.odds import Odds

_FIRST_PRIOR = 0.7  # Of a drafter that has not been tried.
_COPY_TOKENS = 31  # With the draft's first token, they fill the widest pass that is cheap on a Mac.
_COPY_PRIOR = 0.6


class _Pick(NamedTuple):
    """One token of a guess. Picks of one `kind` are right about equally often."""

    token: int
    source: str
    chance: float
    kind: Hashable = None  # None if its source keeps its own odds.


class Joiner:
    """One for each reply. Like offers, picks are scored whether or not they were verified."""

    def __init__(self, odds: Odds, counts: Counts | None) -> None:
        self._odds = odds
        self._counts = counts
        self._open: list[deque[_Pick]] = []  # Each has been right so far, and starts at the next token.

    def outlook(self, depth: int) -> list[float]:
        """The chance of each drafted token, before there are any. An untried depth is like the one before."""
        chances = [_FIRST_PRIOR]
        for at in range(depth):
            chances.append(self._odds.chance(("drafted", at), chances[-1]))
        return chances[1:]

    def join(self, draft: Draft, copy: Guess) -> Guess:
        """Follows the draft, with the copy beside it, until the copy is the likelier of the two."""
        depths = enumerate(draft.tokens)
        self._open.append(deque(_Pick(token, draft.source, 0.0, ("drafted", at)) for at, token in depths))
        run: list[_Pick] = []
        rest = list(map(_Pick, copy.tokens, copy.sources, copy.chances))
        for token, confidence, usual in zip(
            draft.tokens, draft.confidences, self.outlook(len(draft.tokens)), strict=True
        ):
            own = self._pick(token, draft.source, ("confident", min(len(run), 2), int(8 * confidence)), usual)
            if rest and rest[0].token == token:
                run.append(self._agreed(own, rest.pop(0)))
                continue
            if rest:
                own, rest[0] = self._disputed("draft", own, rest[0]), self._disputed("copy", rest[0], own)
                loser = min(own, rest[0], key=lambda pick: pick.chance)
                self._open.append(deque([*(pick._replace(kind=None) for pick in run), loser]))
                if loser is own:
                    break
            run.append(own)
            rest = self._copy_after([pick.token for pick in run])
        run += rest
        self._open.append(deque(run))
        return Guess([p.token for p in run], [p.chance for p in run], [p.source for p in run])

    def advance(self, token: int) -> None:
        still_open = []
        for picks in self._open:
            pick = picks.popleft()
            if pick.kind is not None:
                self._odds.record(pick.kind, pick.token == token)
            if picks and pick.token == token:
                still_open.append(picks)
        self._open = still_open

    def _agreed(self, own: _Pick, copied: _Pick) -> _Pick:
        kind = ("agreed", int(4 * own.chance), int(5 * copied.chance))
        return self._pick(own.token, own.source, kind, 1 - (1 - own.chance) * (1 - copied.chance) / 2)

    def _disputed(self, side: str, pick: _Pick, rival: _Pick) -> _Pick:
        """At most one of the two is right."""
        prior = pick.chance * (1 - rival.chance) / (1 - 0.999 * pick.chance * rival.chance)
        kind = ("disputed", side, int(4 * pick.chance), int(5 * rival.chance))
        return self._pick(pick.token, pick.source, kind, prior)

    def _copy_after(self, tokens: Sequence[int]) -> list[_Pick]:
        match = self._counts.lookup(after=tokens) if self._counts else None
        if match is None:
            return []
        source = match.corpus.source(match.place)
        first, *others = match.corpus.passage(match.place, _COPY_TOKENS)
        vote = ("after draft", min(match.length.bit_length(), 6), int(10 * match.share))
        picks = [self._pick(first, source, vote, _COPY_PRIOR * match.share)]
        for length, token in enumerate(others, match.length + 1):
            picks.append(self._pick(token, source, ("onward", length.bit_length()), _COPY_PRIOR))
        return picks

    def _pick(self, token: int, source: str, kind: Hashable, prior: float) -> _Pick:
        return _Pick(token, source, self._odds.chance(kind, prior), kind)
