"""The tokenizer, reduced to what the server asks of it."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence


class Vocabulary:
    def __init__(
        self,
        pieces: Sequence[bytes],
        encode: Callable[[str], list[int]],
        control: Mapping[str, int],
        eos: Iterable[int],
        bos: int | None = None,
    ) -> None:
        """`pieces` has an entry for every logit. `bos` is set only if the tokenizer adds one by itself."""
        self.pieces = pieces
        self.encode = encode  # Adds no BOS, and reads a control token's text as that token.
        self.control = control
        self.control_ids = frozenset(control.values())
        self.control_pattern = re.compile(_any_of(control))
        self.eos = frozenset(eos)
        self.bos = bos
        self._sorted = sorted(pieces)

    def __len__(self) -> int:
        return len(self.pieces)

    def spell(self, ids: Iterable[int]) -> bytes:
        """The tokens' bytes, which may end within a character."""
        return b"".join([self.pieces[token] for token in ids])

    def decode(self, ids: Iterable[int]) -> str:
        return self.spell(ids).decode(errors="replace")

    def extends(self, piece: bytes) -> bool:
        """Whether some longer token begins with these bytes."""
        at = bisect_right(self._sorted, piece)
        return at < len(self._sorted) and self._sorted[at].startswith(piece)

    def encode_after(self, before: bytes, text: bytes) -> list[int]:
        """The ids of `text` where it follows `before`; none if a token would straddle the two."""
        ids = self.encode((before + text).decode(errors="ignore"))
        start, size = len(ids), 0
        while start and size < len(text):
            start -= 1
            size += len(self.pieces[ids[start]])
        return ids[start:] if size == len(text) else []


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words, nested as a trie: some tokenizers have thousands."""
    branches: dict[str, list[str]] = {}
    for word in words:
        branches.setdefault(word[:1], []).append(word[1:])
    options = [re.escape(first) + _any_of(rest) for first, rest in branches.items() if first]
    if "" in branches:
        options.append("")
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options) if options else '(?!)'})"
