"""Guesses the token that most often followed the reply's last few, and goes on copying from there."""

from collections.abc import Sequence
from typing import NamedTuple

from mlx_fill.fill.guess import Span, until_fence
from mlx_fill.fill.sources.corpus import BREAK, LONGEST, ORDERS, Corpus, Ending
from mlx_fill.fill.sources.library import Library, encode
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.events import Event, Position

_FIRST_TOKENS = 128  # Most replies are short, so a reply's own corpus starts small.
_TOKEN_BYTES = 4
_VOTERS = 8  # The latest places of an ending.
_FADE = 0.9  # What a place's vote is worth beside the next later one's.
_NOVELTY = 0.15  # The votes that an ending leaves to shorter ones, for each different token that followed it.
_SETTLED = 0.05  # Shorter endings are not asked when this little of the vote is left.
_MEASURED = 3  # Places of the winning token among which the longest match is sought.


class Vote(NamedTuple):
    """The likeliest next token stands at `place`, after `length` tokens that are the reply's last."""

    corpus: Corpus
    place: int
    length: int
    share: float  # Of the vote.


class Counts:
    """Looks in the reply itself, in the request's prediction, and in the server's library."""

    def __init__(self, vocabulary: Vocabulary, library: Library, shared: Corpus, prediction: str) -> None:
        self._vocabulary = vocabulary
        self._library = library
        self._shared = shared
        self._own = Corpus(_FIRST_TOKENS)
        if prediction:
            predicted = encode(vocabulary, prediction)
            self._own = Corpus(len(predicted) + _FIRST_TOKENS)
            self._own.add(predicted, "prediction")
        self._own.add([], "echo")
        self._start = self._own.end
        self._ending = Ending()
        self.latest: Vote | None = None  # Behind the last suggestion.

    def lookup(self, after: Sequence[int] = (), may_end: bool = False) -> Vote | None:
        """What would follow if the reply went on with `after`. Asking changes nothing.

        As in PPM compression, the longest known ending votes first. The fewer its places, the older they
        are and the more they disagree, the more of the vote it leaves to shorter endings. With `may_end`,
        the end of a passage can win.
        """
        ending = self._ending.then(after) if after else self._ending
        votes: dict[int, float] = {}
        voters: dict[int, list[tuple[Corpus, int]]] = {}
        left = 1.0
        for level in reversed(range(len(ORDERS))):
            counts: dict[int, float] = {}
            for corpus, place, weight in self._voters(ending, level):
                if (token := corpus.tokens[place]) != BREAK or may_end:
                    counts[token] = counts.get(token, 0.0) + weight
                    if token not in votes:
                        voters.setdefault(token, []).append((corpus, place))
            if counts:
                total = sum(counts.values())
                scale = left / (total + _NOVELTY * len(counts))
                for token, count in counts.items():
                    votes[token] = votes.get(token, 0.0) + count * scale
                if (left := left - total * scale) < _SETTLED:
                    break
        if not votes:
            return None
        token = max(votes, key=votes.__getitem__)
        matches = [
            Vote(corpus, place, corpus.match(ending, place), votes[token])
            for corpus, place in voters[token][:_MEASURED]
        ]
        return max(matches, key=lambda match: match.length)

    def suggest(self, written: bytearray, position: Position) -> list[Span]:
        """The token that won the vote, and then what followed it in one place, which is less sure."""
        in_value = position.key is not None
        match = self.latest = self.lookup(may_end=in_value)
        if match is None:
            return []
        tokens = match.corpus.passage(match.place, LONGEST)
        text, split = self._vocabulary.spell(tokens), len(self._vocabulary.spell(tokens[:1]))
        from_reply = match.corpus is self._own and match.place >= self._start  # Which has not ended yet.
        whole = len(tokens) < LONGEST and not from_reply
        if in_value and len(kept := until_fence(text, written)) < len(text):
            text, tokens, whole = kept, [], True
        source, section = match.corpus.source(match.place), position.section.value
        vote = ("vote", section, min(match.length.bit_length(), 6), int(10 * match.share))
        depth = _TOKEN_BYTES * match.length + split
        return [
            Span(text[:split], source, vote, 0.8 * match.share, tokens=tokens[:1]),
            Span(text[split:], source, ("copy", section), 0.0, depth, 0.0, whole, tokens),
        ]

    def advance(self, token: int, events: Sequence[Event]) -> None:
        if not self._own.room:
            self._own = self._own.grown(2 * self._own.end)
        self._own.append(token, self._ending)
        self._ending = self._ending.then([token])

    def finish(self, events: Sequence[Event]) -> None:
        self._library.remember(self._own.tokens[self._start : self._own.end])

    def _voters(self, ending: Ending, level: int) -> list[tuple[Corpus, int, float]]:
        """The latest places of an ending, each with a weight that falls with its age."""
        voters: list[tuple[Corpus, int, float]] = []
        age = 50  # In tokens, from a start that keeps the very latest from outvoting all others.
        for corpus in (self._own, self._shared):
            age += corpus.end
            for place in corpus.places(ending, level, _VOTERS - len(voters)):
                voters.append((corpus, place, _FADE ** len(voters) * (age - place) ** -0.3))
        return voters
