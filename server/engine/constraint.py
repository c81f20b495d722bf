"""Holds one reply to its grammars, from the point at which they apply. Before that, text is free. No MLX."""

import codecs
import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from mlx_fill.parsers.events import Position, Section
from mlx_fill.server.engine.matcher import Lexicon, Matcher, MatcherError

_RECENT_BYTES = 512  # Reaches back over a call's opener and name.
_BAN_BYTES = 64


@dataclass(frozen=True, slots=True)
class Ban:
    """Text that may not be written. `others` is the grammar of all text that lacks it."""

    text: re.Pattern[bytes]
    others: Matcher


@dataclass(frozen=True, slots=True)
class Terms:
    """What a request holds its replies to."""

    starts: re.Pattern[bytes]  # Ends wherever a grammar may have begun.
    calls: Sequence[Matcher] = ()
    answer: Matcher | None = None
    opening: Matcher | None = None  # Of reasoning, where the model may begin with that.
    eager: bool = False  # Whether the grammars apply once reasoning is over, or only once a call opens.
    parallel: bool = True
    ban: Ban | None = None
    closer: bytes = b""  # Ends reasoning.
    # If there is one, the turn may not end inside reasoning: neither by an EOS token nor by this text.
    escapes: re.Pattern[bytes] | None = None
    budget: int | None = None
    # Whether the parser makes a good call of a reply that ends so, although no grammar has it.
    forgiven: Callable[[bytes, Position], bool] = lambda _text, _position: False


class GrammarConstraint:
    def __init__(
        self, lexicon: Lexicon, terms: Terms, position: Position, tail: bytes, begun: bytes = b""
    ) -> None:
        """`tail` is the turn so far, and `begun` the content in it."""
        self._lexicon = lexicon
        self._eos = lexicon.vocabulary.eos
        self._terms = terms
        self._recent = tail
        self._position = position
        self._live: list[Matcher] = []  # The grammars that the reply still fits. Without any it is free.
        self._answer: Matcher | None = None
        self._opening: Matcher | None = None
        self._due: deque[int] = deque()  # Forced while no grammar applies, as the close of reasoning is.
        self._reasoning = position.section is Section.REASONING
        self._closed = False  # By us, though a parser inside a drafted call cannot see that yet.
        self._thought = 0
        self._missed = False  # Whether the open call went past the point at which a grammar could join it.
        if not (terms.eager and position.section is Section.CONTENT):
            self._follow(position)
        elif begun and not terms.answer:  # Some calls are known for calls only at the start of a line.
            self._due.extend(lexicon(b"\n"))
        else:
            self._bind([begun])
            if terms.opening and (opening := terms.opening.after(b"")):
                self._opening = opening
                self._live.append(opening)

    @property
    def bound(self) -> bool:
        return bool(self._live or self._due)

    def allows(self, token: int) -> bool:
        if forced := self.forced():
            return token == forced[0]  # So the tokens are the same with fill and without.
        if token in self._eos:
            return self._may_end()
        if self._live:
            return any(matcher.allows(token) for matcher in self._live)
        terms, before = self._terms, self._recent[-_BAN_BYTES:]
        for banned in (terms.ban and terms.ban.text, self._reasoning and terms.escapes):
            for match in banned.finditer(before + self._lexicon.tokens[token]) if banned else ():
                if match.end() > len(before):
                    return False
        return True

    def mask(self) -> NDArray[np.bool_]:
        """Asked only after a refusal. In reasoning, that means that the model has done thinking."""
        if self._reasoning and not self._due:
            self._close()
        allowed = np.zeros(len(self._lexicon.vocabulary), np.bool_)
        if forced := self.forced():
            allowed[forced[0]] = True
            return allowed
        for matcher in self._live or self._unbanned():
            allowed |= matcher.mask()
        allowed[list(self._eos)] = self._may_end()
        if not allowed.any():
            raise MatcherError("No token of this model can continue the reply within its schema.")
        return allowed

    def forced(self) -> Sequence[int]:
        if self._due or not self._live:
            return self._due
        return commonprefix([matcher.forced for matcher in self._live])

    def consume(self, token: int, position: Position) -> None:
        self._recent, self._position = self._recent[-_RECENT_BYTES:] + self._lexicon.tokens[token], position
        if self._live:
            self._advance(token, position)
            return
        self._thought += self._reasoning
        if self._due:
            self._due.popleft()
            if self._due:
                return
            self._closed = True
        self._follow(position)

    def _may_end(self) -> bool:
        if self._live:
            complete = any(matcher.complete for matcher in self._live)
            return complete or self._terms.forgiven(self._recent, self._position)
        return not (self._reasoning and self._terms.escapes)

    def _unbanned(self) -> list[Matcher]:
        recent = self._recent[-_BAN_BYTES:].decode(errors="ignore").encode()
        others = self._terms.ban.others if self._terms.ban else None
        matcher = others and (others.after(recent) or others.after(b""))
        return [matcher] if matcher else []

    def _advance(self, token: int, position: Position) -> None:
        self._live = [matcher for matcher in self._live if matcher.allows(token)]
        if not self._live:
            raise MatcherError(f"Token {token} is outside the reply's grammar.")
        for matcher in self._live:
            matcher.consume(token)
        if position.section is Section.REASONING and self._opening in self._live:
            self._live, self._recent = [], b""
            self._follow(position)
        elif position.tool and position.proven:  # What reads as a call is no answer, though it may fit both.
            self._live = [matcher for matcher in self._live if matcher is not self._answer] or self._live
        elif self._terms.parallel and not (self._terms.eager or position.tool) and self._may_end():
            self._live, self._recent = [], b""

    def _follow(self, position: Position) -> None:
        """Watch free text for the point at which something applies."""
        terms, thinking = self._terms, position.section is Section.REASONING
        self._closed &= thinking
        self._reasoning = thinking and not self._closed
        self._missed &= position.tool is not None
        if self._reasoning:
            if terms.budget is not None and self._thought >= terms.budget and not self._inside_character():
                self._close()
        elif terms.eager:
            self._bind([*self._beginnings(), b""])
        elif position.section is Section.CALL and position.proven and not self._missed:
            self._bind(self._beginnings())
            self._missed = not self._live and position.tool is not None

    def _beginnings(self) -> list[bytes]:
        return [self._recent[match.end() :] for match in self._terms.starts.finditer(self._recent)]

    def _bind(self, beginnings: Iterable[bytes]) -> None:
        """Start the grammars that have the first of these texts that any of them has."""
        terms = self._terms
        for text in beginnings:
            self._answer = terms.answer and terms.answer.after(text)
            self._live = [m for m in (*(calls.after(text) for calls in terms.calls), self._answer) if m]
            if self._live:
                return

    def _inside_character(self) -> bool:
        end = self._recent[-3:]
        return codecs.utf_8_decode(end, "ignore", False)[1] < len(end)

    def _close(self) -> None:
        closer = self._terms.closer
        marker = closer.lstrip()
        begun = next((n for n in range(len(marker) - 1, 0, -1) if self._recent.endswith(marker[:n])), 0)
        self._due.extend(self._lexicon(marker[begun:] if begun else closer))
