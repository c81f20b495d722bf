"""Rendered text to token ids: users' text stays text, and only new text is tokenised."""

import secrets
from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from mlx_fill.configs.lru import Lru
from mlx_fill.fill.vocabulary import Vocabulary

T = TypeVar("T")

_CACHED_TOKENS = 2_000_000
_ENTRY_TOKENS = 64  # An entry takes as much room as this many tokens, before it holds any.
_COUNTING_CHARS = 100_000
_USUAL_TOKEN_CHARS = 5
_TOKENS_FROM_A_CUT = 8  # The most that cutting through a word is taken to add.


class TooLongError(Exception):
    """The text holds at least `tokens` tokens, which is over the limit."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


@dataclass(frozen=True, slots=True)
class Encoded:
    ids: list[int]
    char_starts: list[int]  # Where each span begins, in the text
    token_starts: list[int]  # and in the ids.

    def span_start(self, char: int) -> int:
        """The token at which the span holding this character begins."""
        return self.token_starts[bisect_right(self.char_starts, char) - 1]


class Encoder:
    """Works span by span, a span being a control token and the text up to the next one.

    No token crosses a span's edge, so spans can be cached: a conversation's history costs a lookup each.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._spans: Lru[array[int]] = Lru(_CACHED_TOKENS, lambda ids: len(ids) + _ENTRY_TOKENS)
        # Goes inside a control token's text to break it up. Digits survive whatever escaping or
        # change of case a template applies, and a client cannot know them.
        self._wedge = f"{secrets.randbelow(10**24):024}"

    def defuse(self, value: T) -> T:
        """A copy of a JSON value in which no text will be read as a control token."""
        result: Any = value
        if isinstance(value, str):
            result = self._vocabulary.control_pattern.sub(
                lambda hit: hit[0][0] + self._wedge + hit[0][1:], value
            )
        elif isinstance(value, Mapping):
            result = {self.defuse(key): self.defuse(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            result = [self.defuse(item) for item in value]
        return result  # type: ignore[no-any-return]

    def spells_control(self, text: str) -> bool:
        return self._vocabulary.control_pattern.search(text) is not None

    def readable(self, text: str) -> str:
        """Undoes `defuse`."""
        return text.replace(self._wedge, "")

    def encode(self, text: str, limit: int) -> Encoded:
        """Raises `TooLongError` as soon as the text is known to exceed `limit` tokens."""
        cuts = sorted(
            {0, len(text), *(hit.start() for hit in self._vocabulary.control_pattern.finditer(text))}
        )
        encoded = Encoded([], cuts, [0])
        ids = encoded.ids
        for start, end in pairwise(cuts):
            span = text[start:end]
            known = self._spans.get(span)
            ids += known or self._spans.put(span, array("i", self._encode_span(span, len(ids), limit)))
            if not start and self._vocabulary.bos is not None and ids[:1] != [self._vocabulary.bos]:
                ids.insert(0, self._vocabulary.bos)
            if len(ids) > limit:
                raise TooLongError(len(ids))
            encoded.token_starts.append(len(ids))
        return encoded

    def remember(self, ids: Sequence[int]) -> None:
        """Keep these ids for their text: a reply that comes back as history then matches its cache."""
        cuts = [at for at, token in enumerate(ids) if token in self._vocabulary.control_ids]
        for start, end in pairwise([*cuts, len(ids)]):
            text = self._vocabulary.decode(ids[start:end])
            # A token that spells nothing, such as padding, would slip into all prompts with the text.
            if "\ufffd" not in text and all(self._vocabulary.pieces[token] for token in ids[start:end]):
                self._spans.put(text, array("i", ids[start:end]))

    def _encode_span(self, span: str, used: int, limit: int) -> list[int]:
        """`used` tokens stand before the span. One that looks too long is first counted piece by piece."""
        encode = self._vocabulary.encode
        if len(span) > max(_COUNTING_CHARS, _USUAL_TOKEN_CHARS * (limit - used)):
            for start in range(0, len(span), _COUNTING_CHARS):
                piece = self.readable(span[start : start + _COUNTING_CHARS])
                used += len(encode(piece)) - _TOKENS_FROM_A_CUT
                if used > limit:
                    raise TooLongError(used)
        first, *rest = span.split(self._wedge)
        ids = encode(first)
        for part in rest:
            # Some tokenizers put a space before a text's first word; here the text goes on.
            ids += self._vocabulary.encode_after(b"\n", part.encode()) or encode(part)
        return ids
