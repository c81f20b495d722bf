"""Guesses that the reply goes on copying some text: the prompt, a prediction, itself or an earlier reply."""

import json
import os
import re
from collections.abc import Iterable

from mlx_fill.fill.corpus import BREAK, Corpus
from mlx_fill.fill.guess import Span
from mlx_fill.parsers.events import Position

_AHEAD = 400  # Bytes offered at a time.
_SURE = 24  # Bytes in a row that show the reply to be a copy.
_WORD_BYTES = 48  # Longer words are not taken for renames.
_REWRITE_CHARS = 500_000
_NEARBY = 600  # How far past an edit the copy is expected to resume.
_WORD = re.compile(rb"(?<!\\)\w+|(?<=\\[nt])\w+")  # The n of an escaped newline begins no word.
_LAST_WORD = re.compile(rb"(?:%s)\Z" % _WORD.pattern)
_LINE_NUMBER = re.compile(r"^[ \t]*L?\d+(?:\t|→|[:|] ?| \| )", re.MULTILINE)
_FENCE = re.compile(rb"(?:\n|\\n)?```")


def index(corpus: Corpus, passages: Iterable[str], escapes: bool) -> None:
    """Add the passages that are new, in each spelling in which a model writes them back."""
    for passage in filter(corpus.is_new, passages):
        bare, numbered_lines = _LINE_NUMBER.subn("", passage)
        views = [passage, bare] if numbered_lines > 1 else [passage]
        # Within a line the spellings look alike and the latest wins, so the likeliest goes last.
        if escapes:
            views.append(escape(views[-1]))
        for view in dict.fromkeys(views):
            corpus.add(view.encode(errors="replace") + BREAK)


def escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Echo:
    """Follows one place in a corpus for as long as the reply agrees with it, across edits."""

    def __init__(self, corpus: Corpus, source: str) -> None:
        self._corpus = corpus
        self._source = source
        self._place = 0  # In the corpus; 0 while nothing is being copied.
        self._written = 0  # The same point, in the reply.
        self._depth = 0
        self._left_at = 0  # Where a sure copy last broke off,
        self._left_after = 0  # and how much was written then.
        self._copied = 0  # Bytes of the reply that followed the corpus.
        self._renames: dict[bytes, bytes] = {}

    def suggest(self, written: bytearray, position: Position) -> list[Span]:
        place, how = self._follow(written) if self._place else (0, "")
        if not place or (self._depth < min(_SURE, len(written)) and not how):
            place, how = self._search(written, place)
        if not place:
            return []
        text, ended, _ = bytes(self._corpus.text[place : place + _AHEAD]).partition(BREAK)
        in_value = position.key is not None
        if in_value and (fence := _FENCE.search(text)) and b"```" not in written[-_AHEAD:]:
            text, ended = text[: fence.start()], BREAK
        if self._renames:
            text = _WORD.sub(lambda word: self._renames.get(word[0], word[0]), text)
        depth = 0 if how == "renamed" else self._depth
        # A match means far more in a reply that has been copying than in one that shares a phrase by chance.
        copying = self._copied > len(written) / 2
        kind = (self._source, how, in_value, copying)
        priors = (0.5, 0.75) if how and (copying or in_value) else (0.0, 0.0)
        return [Span(text, self._source, kind, priors[0], depth, priors[1], whole=bool(ended))]

    def _follow(self, written: bytearray) -> tuple[int, str]:
        """Walk the reply and the corpus side by side, taking a changed word as a rename."""
        corpus = self._corpus.text
        while True:
            new = written[self._written :]
            old = corpus[self._place : self._place + len(new)]
            same = len(new) if new == old else len(os.path.commonprefix([bytes(new), bytes(old)]))
            if self._renames:
                for word in _WORD.findall(new[: same - 1]):
                    self._renames.pop(bytes(word), None)
            self._written += same
            self._place += same
            self._depth += same
            self._copied += same
            if same == len(new):
                return self._place, ""
            begun = _LAST_WORD.search(written, max(0, self._written - _WORD_BYTES), self._written)
            back = len(begun[0]) if begun else 0
            before = _WORD.match(corpus, self._place - back, self._place + _WORD_BYTES)
            after = _WORD.match(written, self._written - back, self._written + _WORD_BYTES)
            if not (before and after and self._depth >= _SURE):
                break
            if after.end() <= self._written and before.end() <= self._place:  # They differ past the word.
                break
            known = self._renames.get(before[0]) == after[0]
            if after.end() == len(written) and not known:
                return before.end(), "renamed"
            if not known and written[after.end()] != corpus[before.end()]:
                break
            self._renames[bytes(before[0])] = bytes(after[0])
            self._written, self._place = after.end(), before.end()
            self._depth = max(self._depth, _SURE) if known else _SURE
        if self._depth >= _SURE:
            self._left_at, self._left_after = self._place, len(written)
        self._place = self._depth = 0
        return 0, ""

    def _search(self, written: bytearray, place: int) -> tuple[int, str]:
        found, length = self._corpus.find(written)
        how = ""
        if self._left_at and len(written) < self._left_after + _NEARBY:
            start, end = max(self._left_at - 8, 0), self._left_at + _NEARBY
            for size in (16, 8, 4, 2):
                at = self._corpus.text.find(written[-size:], start, end)
                if at >= 0 and len(written) >= size:
                    near = self._corpus.match(written, at + size)
                    if near + 8 >= length:
                        found, length, how = at + size, near, "resumed"
                    break
        if place and self._depth >= length:
            return place, how if place == found else ""
        self._place, self._written, self._depth = found, len(written), length
        return found, how


class Rewrite(Echo):
    """Echo of a text that the reply may repeat from its first token: a prediction, or code to change."""

    def __init__(self, text: str, source: str, prior: float) -> None:
        spelled = text[:_REWRITE_CHARS].encode(errors="replace") + BREAK
        super().__init__(Corpus(len(spelled) + 1), source)
        self._prior = prior
        self._place = self._left_at = self._corpus.end
        self._corpus.add(spelled)

    def suggest(self, written: bytearray, position: Position) -> list[Span]:
        spans = super().suggest(written, position)
        if self._depth < len(written):
            return spans
        self._depth = max(self._depth, _SURE * bool(written))
        return [
            span._replace(kind=(self._source, "from the start"), prior=self._prior, onward=0.95)
            for span in spans
        ]


class SelfEcho(Echo):
    """Echo over the reply itself. Its corpus starts small, since most replies are."""

    _BATCH = 48  # Indexing has a fixed cost for each call.
    _FIRST_BYTES = 2048

    def __init__(self) -> None:
        super().__init__(Corpus(self._FIRST_BYTES), "echo")
        self._indexed = 0

    def suggest(self, written: bytearray, position: Position) -> list[Span]:
        if len(written) - self._indexed >= self._BATCH:
            if len(written) > self._corpus.capacity_bytes:  # The same text gets the same places.
                self._corpus, self._indexed = Corpus(4 * len(written)), 0
            self._corpus.add(bytes(written[self._indexed :]))
            self._indexed = len(written)
        return [
            span._replace(kind=("own", span.kind), whole=False) for span in super().suggest(written, position)
        ]
