"""The server's recent prompts and replies, in one corpus of bounded size."""

import json
import re
from collections.abc import Iterator, Sequence

from mlx_fill.fill.sources.corpus import BREAK, Corpus
from mlx_fill.fill.vocabulary import Vocabulary

_CAPACITY_TOKENS = 1 << 20
_LINE_NUMBER = re.compile(r"^[ \t]*L?\d+(?:\t|→|[:|] ?| \| )", re.MULTILINE)


class Library:
    """When the corpus is full, a new one takes its place. Replies that are under way keep the old one."""

    def __init__(self, vocabulary: Vocabulary, capacity_tokens: int = _CAPACITY_TOKENS) -> None:
        self._vocabulary = vocabulary
        self._capacity = capacity_tokens
        self._shelf = self._empty()

    def read(self, passages: Sequence[str], escapes: bool) -> Corpus:
        """Index the passages that are new, in each spelling in which a model writes them back."""
        corpus, known = self._shelf
        tokens = self._new_tokens(passages, escapes, known)
        if len(tokens) > corpus.room:
            corpus, known = self._shelf = self._empty()
            tokens = self._new_tokens(passages, escapes, known)
        corpus.add(tokens, "echo")
        return corpus

    def remember(self, reply: Sequence[int]) -> None:
        self._shelf[0].add([*reply, BREAK], "history")

    def _empty(self) -> tuple[Corpus, set[int]]:
        return Corpus(self._capacity), set()

    def _new_tokens(self, passages: Sequence[str], escapes: bool, known: set[int]) -> list[int]:
        """Only a conversation's latest text counts, so that a huge one does not start over at every turn."""
        room, new = self._capacity, []  # In characters: a token has several, and a passage several spellings.
        for passage in reversed(passages):
            if room > 0 and passage and (key := hash((passage, escapes))) not in known:
                known.add(key)
                new.append(passage[-room:])
            room -= len(passage)
        tokens: list[int] = []
        for passage in reversed(new):
            for spelling in dict.fromkeys(_spellings(passage, escapes)):
                tokens += encode(self._vocabulary, spelling)
        return tokens[-self._capacity // 2 :]


def encode(vocabulary: Vocabulary, passage: str) -> list[int]:
    # JSON can carry half of a surrogate pair, which tokenizers refuse.
    return [*vocabulary.encode(passage.encode(errors="replace").decode()), BREAK]


def escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _spellings(passage: str, escapes: bool) -> Iterator[str]:
    """Within a line they look alike and the latest wins, so the likeliest comes last."""
    yield passage
    bare, numbered_lines = _LINE_NUMBER.subn("", passage)
    if numbered_lines > 1:
        yield (passage := bare)
    if escapes:
        yield escape(passage)
