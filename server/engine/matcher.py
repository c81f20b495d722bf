"""llguidance, in this model's tokens. No MLX."""

import re
from collections.abc import Mapping
from functools import cached_property
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.grammar.compiler import new_matcher

_NEVER = b"\xff"  # llguidance's prefix for a token that is not text.


class MatcherError(Exception):
    """A grammar did not compile, or its matcher broke down."""


class Lexicon:
    """The vocabulary as grammars see it. `spellings` has a byte for each control token that they use."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, spellings: Mapping[str, str]) -> None:
        self.vocabulary = vocabulary
        codes = "".join(spellings.values()).encode()
        self._codes = re.compile(b"([\\x00%b])" % codes)
        reserved = re.compile(b"[\\x00\\xff%b]" % codes)
        self.tokens = [
            piece if piece and not reserved.search(piece) else _NEVER for piece in vocabulary.pieces
        ]
        for text, token in vocabulary.control.items():
            self.tokens[token] = spellings[text].encode() if text in spellings else _NEVER
        for token in vocabulary.eos:
            self.tokens[token] = _NEVER
        self.eos_token_id = len(self.tokens)  # A stand-in: `Constraint` decides about the real ones.
        self.tokens.append(_NEVER + b"eos")
        self._bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}
        self._tokenizer = LLTokenizer(TokenizerWrapper(self))
        # An item for each key of each tool can be alive at once. The default limits suit a single schema.
        self._limits = LLParserLimits(
            max_items_in_row=50_000,
            step_max_items=2_000_000,
            initial_lexer_fuel=20_000_000,
            step_lexer_fuel=5_000_000,
            precompute_large_lexemes=False,
            verbose_errors=False,
        )

    def __call__(self, spelled: bytes) -> list[int]:
        """The tokenizer's own ids for a text in the middle of a reply."""
        return [token for span in self._codes.split(spelled) if span for token in self._encode(span)]

    def _encode(self, text: bytes) -> list[int]:
        for before in (b"", b"\n"):  # Some tokenizers put a space before a text.
            ids = self.vocabulary.encode_after(before, text)
            if b"".join([self.tokens[token] for token in ids]) == text:
                return ids
        return [self._bytes.get(byte, self.eos_token_id) for byte in text]

    def compile(self, grammar: str) -> "Matcher":
        """Releases the GIL while it works."""
        return Matcher(self, new_matcher(self._tokenizer, grammar, self._limits), len(grammar))


class Matcher:
    """A place in a grammar. A compiled grammar is shared, and is only ever asked for `after`."""

    def __init__(self, lexicon: Lexicon, matcher: LLMatcher, characters: int) -> None:
        self.characters = characters  # Of its grammar.
        self._lexicon = lexicon
        self._matcher = matcher
        self._check()

    def after(self, text: bytes) -> "Matcher | None":
        """A copy that has read the text, if the grammar has it."""
        copy = Matcher(self._lexicon, self._matcher.deep_copy(), self.characters)
        tokens = self._lexicon(text)
        return copy if copy._matcher.try_consume_tokens(tokens) == len(tokens) else None

    @property
    def complete(self) -> bool:
        return self._matcher.is_accepting()

    @cached_property
    def forced(self) -> list[int]:
        """Stops short of any token that could merge with what the grammar lets follow."""
        tokens = [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()
        return list(takewhile(lambda token: token != self._lexicon.eos_token_id, tokens))

    def allows(self, token: int) -> bool:
        if self._lexicon.tokens[token] == _NEVER or self._matcher.is_stopped():
            return False
        allowed = self._matcher.validate_tokens([token]) == 1
        self._check()
        return allowed

    def mask(self) -> NDArray[np.bool_]:
        width = len(self._lexicon.vocabulary)
        if self._matcher.is_stopped():
            return np.zeros(width, np.bool_)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=width, bitorder="little").view(np.bool_)

    def consume(self, token: int) -> None:
        self.__dict__.pop("forced", None)
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        # llguidance raises nothing, and a matcher that has failed looks like one that has finished.
        if self._matcher.is_error():
            raise MatcherError(self._matcher.get_error().strip().splitlines()[0])
