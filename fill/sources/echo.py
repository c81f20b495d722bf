"""Follows a copy across the edits that the reply makes in it: renames, insertions and deletions."""

import os
import re
from collections.abc import Iterator, Sequence

from mlx_fill.fill.guess import Span, until_fence
from mlx_fill.fill.sources.counts import Counts, Vote
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.events import Event, Position

_AHEAD = 400  # Bytes offered at a time.
_SURE = 24  # Bytes in a row that show the reply to be a copy.
_SURE_TOKENS = 6
_SETTLED = 96  # Bytes past an edit, from where the counts know as much.
_WORD_BYTES = 48  # Longer words are not taken for renames.
_NEARBY = 600  # How far past an edit the copy is expected to resume.
_CHUNK_TOKENS = 128
_WORD = re.compile(rb"(?<!\\)\w+|(?<=\\[nt])\w+")  # The n of an escaped newline begins no word.
_LAST_WORD = re.compile(rb"(?:%s)\Z" % _WORD.pattern)


class Echo:
    """Keeps a place in one text. It works on bytes, since a word is other tokens in other surroundings."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._text = bytearray()
        self._more: Iterator[bytes] = iter(())  # The rest of the text, which is read only when it is near.
        self._place: int | None = None  # In the text; None while it is not being copied.
        self._written = 0  # The same point, in the reply.
        self._depth = 0
        self._left_at: int | None = None  # Where a sure copy last broke off,
        self._left_after = 0  # and how much was written then.
        self._copied = 0  # Bytes of the reply that followed the text.
        self._renames: dict[bytes, bytes] = {}

    def advance(self, token: int, events: Sequence[Event]) -> None:
        """It catches up when it is asked, a run at a time."""

    def finish(self, events: Sequence[Event]) -> None:
        """It keeps nothing for later replies."""

    def _locate(self, written: bytearray) -> tuple[int | None, str]:
        """Where the copy goes on, and the edit that it has just crossed, if any."""
        place, how = self._follow(written)
        if place is None or (self._depth < min(_SURE, len(written)) and not how):
            return self._resume(written) or (place, how)
        return place, how

    def _offer(self, place: int, how: str, written: bytearray, position: Position) -> list[Span]:
        text = bytes(self._text[place : place + _AHEAD])
        in_value = position.key is not None
        text = until_fence(text, written) if in_value else text
        whole = len(text) < _AHEAD
        spelled = _WORD.sub(lambda word: self._renames.get(word[0], word[0]), text) if self._renames else text
        depth = 0 if how == "renamed" else self._depth
        # A match means far more in a reply that has been copying than in one that shares a phrase by chance.
        copying = self._copied > len(written) / 2
        priors = (0.5, 0.75) if how and (copying or in_value) else (0.0, 0.0)
        kind = (self._source, how, in_value, copying)
        return [Span(spelled, self._source, kind, priors[0], depth, priors[1], whole, leads=spelled != text)]

    def _follow(self, written: bytearray) -> tuple[int | None, str]:
        """Walk the reply and the text side by side, taking a changed word as a rename."""
        if self._place is None:
            return None, ""
        text = self._text
        while (
            len(text) < self._place + len(written) - self._written + _NEARBY
            and (more := next(self._more, None)) is not None
        ):
            text += more
        while True:
            new = written[self._written :]
            old = text[self._place : self._place + len(new)]
            same = len(new) if new == old else len(os.path.commonprefix([bytes(new), bytes(old)]))
            if self._renames:
                for word in _WORD.findall(new[: max(same - 1, 0)]):
                    self._renames.pop(bytes(word), None)
            self._written += same
            self._place += same
            self._depth += same
            self._copied += same
            if same == len(new):
                return self._place, ""
            begun = _LAST_WORD.search(written, max(0, self._written - _WORD_BYTES), self._written)
            back = len(begun[0]) if begun else 0
            before = _WORD.match(text, max(self._place - back, 0), self._place + _WORD_BYTES)
            after = _WORD.match(written, self._written - back, self._written + _WORD_BYTES)
            if not (before and after and self._depth >= _SURE):
                break
            if after.end() <= self._written and before.end() <= self._place:  # They differ past the word.
                break
            known = self._renames.get(before[0]) == after[0]
            if after.end() == len(written) and not known:
                return before.end(), "renamed"
            if not known and written[after.end()] not in text[before.end() : before.end() + 1]:
                break
            self._renames[bytes(before[0])] = bytes(after[0])
            self._written, self._place = after.end(), before.end()
            self._depth = max(self._depth, _SURE) if known else _SURE
        if self._depth >= _SURE:
            self._left_at, self._left_after = self._place, len(written)
        self._place, self._depth = None, 0
        return None, ""

    def _resume(self, written: bytearray) -> tuple[int, str] | None:
        """Look for the reply's last bytes shortly after the place where the copy broke off."""
        if self._left_at is None or len(written) >= self._left_after + _NEARBY:
            return None
        start, end = max(self._left_at - 8, 0), self._left_at + _NEARBY
        for size in (16, 8, 4, 2):
            if len(written) >= size and (at := self._text.find(written[-size:], start, end)) >= 0:
                if self._place is None or self._depth < size:
                    self._place, self._written, self._depth = at + size, len(written), size
                return self._place, "resumed" if self._place == at + size else ""
        return None


class EditedCopy(Echo):
    """Takes up any text that the counts find the reply to be copying, and speaks only after an edit."""

    def __init__(self, counts: Counts, vocabulary: Vocabulary) -> None:
        super().__init__("echo")
        self._counts = counts
        self._vocabulary = vocabulary
        self._edited = False

    def suggest(self, written: bytearray, position: Position) -> list[Span]:
        place, how = self._locate(written)
        match = self._counts.latest
        if match and match.length >= _SURE_TOKENS and self._depth < _SURE:
            self._take_up(match, len(written))
            place, how = self._place, ""
        self._edited = bool(how) or (self._edited and self._depth < _SETTLED)
        if place is None:
            return []
        ahead = self._text[place : place + _AHEAD] if self._renames else b""
        if self._edited or not self._renames.keys().isdisjoint(_WORD.findall(bytes(ahead))):
            return self._offer(place, how, written, position)
        return []

    def _take_up(self, match: Vote, written: int) -> None:
        back = min(match.length, 2 * _SURE_TOKENS)
        before = match.corpus.tokens[match.place - back : match.place]
        self._text = bytearray(self._vocabulary.spell(token for token in before if token >= 0))
        self._place, self._written, self._left_at = len(self._text), written, None
        self._depth = max(4 * match.length, _SURE)
        self._source, self._more, self._edited = match.corpus.source(match.place), self._read(match), False
        self._text += next(self._more)

    def _read(self, match: Vote) -> Iterator[bytes]:
        for start in range(match.place, len(match.corpus.tokens), _CHUNK_TOKENS):
            tokens = match.corpus.passage(start, _CHUNK_TOKENS)
            yield self._vocabulary.spell(tokens)
            if len(tokens) < _CHUNK_TOKENS:
                return


class Rewrite(Echo):
    """A text that the reply may repeat from its first token: a prediction, or code to change."""

    def __init__(self, text: str, source: str, prior: float) -> None:
        super().__init__(source)
        self._text += text.encode(errors="replace")
        self._prior = prior
        self._place = self._left_at = 0

    def suggest(self, written: bytearray, position: Position) -> list[Span]:
        place, how = self._locate(written)
        spans = [] if place is None else self._offer(place, how, written, position)
        if self._depth >= _SURE:
            spans = [span._replace(leads=True) for span in spans]
        if self._depth < len(written):
            return spans
        self._depth = max(self._depth, _SURE * bool(written))
        return [
            span._replace(kind=(self._source, "from the start"), prior=self._prior, onward=0.95)
            for span in spans
        ]
