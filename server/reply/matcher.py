"""llguidance, in this model's tokens."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.grammar.compiler import new_matcher

Mask = NDArray[np.bool_]  # Whether each token is allowed.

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
        self._controls = {code.encode(): text.encode() for text, code in spellings.items()}
        reserved = re.compile(b"[\\x00\\xff%b]" % codes)
        self.tokens = [
            piece if piece and not reserved.search(piece) else _NEVER for piece in vocabulary.pieces
        ]
        for text, token in vocabulary.control.items():
            self.tokens[token] = spellings[text].encode() if text in spellings else _NEVER
        for token in vocabulary.eos:
            self.tokens[token] = _NEVER
        # Matchers are asked about text byte by byte, so a byte that the model lacks gets a token too.
        self.tokens += sorted({bytes([byte]) for byte in range(1, 255)}.difference(self.tokens))
        self.eos_token_id = len(self.tokens)  # A stand-in: `Constraint` decides about the real ones.
        self.tokens.append(_NEVER + b"eos")
        singles = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}
        self._byte_tokens = [singles.get(byte, self.eos_token_id) for byte in range(255)]
        self._byte_tokens.append(self.eos_token_id)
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

    def bytewise(self, spelled: bytes) -> list[int]:
        return [self._byte_tokens[byte] for byte in spelled]

    def pieces(self, spelled: bytes) -> list[tuple[bytes, bool]]:
        """A text as the parser takes it: each piece, and whether it is a control token."""
        spans = filter(None, self._codes.split(spelled))
        return [(self._controls.get(span, span), span in self._controls) for span in spans]

    @cached_property
    def numerals(self) -> Mask:
        """The tokens that would make a number longer."""
        return np.array([piece[:1] in b"0123456789.eE" for piece in self.tokens[: len(self.vocabulary)]])

    def compile(self, grammar: str) -> "Matcher":
        """Releases the GIL while it works."""
        return Matcher(self, new_matcher(self._tokenizer, grammar, self._limits), len(grammar))

    def _encode(self, text: bytes) -> list[int]:
        for before in (b"", b"\n"):  # Some tokenizers put a space before a text.
            ids = self.vocabulary.encode_after(before, text)
            if b"".join([self.tokens[token] for token in ids]) == text:
                return ids
        return self.bytewise(text)


class Matcher:
    """A place in a grammar. Each question is about the place after `text`, and only `consume` moves it.

    A compiled grammar is shared, and is only ever asked for `after`.
    """

    def __init__(self, lexicon: Lexicon, matcher: LLMatcher, characters: int) -> None:
        self.characters = characters  # Of its grammar.
        self._lexicon = lexicon
        self._matcher = matcher
        self._check()

    def after(self, text: bytes) -> "Matcher | None":
        """A copy that has read the text, if the grammar has it."""
        copy = Matcher(self._lexicon, self._matcher.deep_copy(), self.characters)
        if not copy.accepts(text):
            return None
        copy.consume(text)
        return copy

    def accepts(self, text: bytes) -> bool:
        if not text or _NEVER in text or self._matcher.is_stopped():
            return not text
        accepted = self._matcher.validate_tokens(self._lexicon.bytewise(text)) == len(text)
        self._check()
        return accepted

    def is_complete(self, text: bytes = b"") -> bool:
        with self._ahead(text):
            return self._matcher.is_accepting()

    def forced(self, text: bytes = b"") -> list[int]:
        """Stops short of any token that could merge with what the grammar lets follow."""
        with self._ahead(text):
            tokens = [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()
        return list(takewhile(lambda token: token < len(self._lexicon.vocabulary), tokens))

    def mask(self, text: bytes = b"") -> Mask:
        width = len(self._lexicon.vocabulary)
        with self._ahead(text):
            if self._matcher.is_stopped():
                return np.zeros(width, np.bool_)
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=width, bitorder="little").view(np.bool_)

    def consume(self, text: bytes) -> None:
        if text:
            self._matcher.consume_tokens(self._lexicon.bytewise(text))
            self._check()

    @contextmanager
    def _ahead(self, text: bytes) -> Iterator[None]:
        self.consume(text)
        yield
        if text:
            self._matcher.rollback(len(text))
        self._check()

    def _check(self) -> None:
        # llguidance raises nothing, and a matcher that has failed looks like one that has finished.
        if self._matcher.is_error():
            raise MatcherError(self._matcher.get_error().strip().splitlines()[0])


class Matchers(list[Matcher]):
    """The grammars that a reply still fits, and the text that they have read. Any one of them is enough."""

    def __init__(self, matchers: Iterable[Matcher] = (), text: bytes = b"") -> None:
        super().__init__(matchers)
        self.text = bytearray(text)

    def accepts(self, text: bytes) -> bool:
        return any(matcher.accepts(text) for matcher in self)

    def is_complete(self, text: bytes) -> bool:
        return any(matcher.is_complete(text) for matcher in self.having(text))

    def having(self, text: bytes) -> list[Matcher]:
        return [matcher for matcher in self if matcher.accepts(text)]

    def consume(self, text: bytes) -> None:
        self[:] = self.having(text)
        self.text += text
        for matcher in self:
            matcher.consume(text)
