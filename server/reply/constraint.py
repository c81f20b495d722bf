"""Holds one reply to its grammars, from the point at which they apply. Before that, text is free."""

import codecs
import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from os.path import commonprefix

import numpy as np

from mlx_fill.parsers.events import Position, Section
from mlx_fill.parsers.grammar.landmarks import Landmarks
from mlx_fill.server.reply.matcher import Lexicon, Mask, Matcher, MatcherError, Matchers
from mlx_fill.server.reply.mending.mender import Mender
from mlx_fill.server.reply.mending.numbers import Numbers

Piece = tuple[bytes, bool]  # Text for the parser, and whether it is a control token.

_RECENT_BYTES = 512  # Reaches back over a call's opener and name.
_MARKER_BYTES = 64
_NUMERAL = re.compile(rb"[-\d]")


class DeadEndError(MatcherError):
    """The request's grammar demands text that the model has no token for."""


@dataclass(frozen=True, slots=True)
class Grammar:
    """Compiled ways to write calls, or an answer. Without `marks`, no slip in it is mended."""

    matchers: Sequence[Matcher]
    numbers: Numbers
    marks: Landmarks | None


@dataclass(frozen=True, slots=True)
class Ban:
    """Text that may not be written. `others` is the grammar of all text that lacks it."""

    text: re.Pattern[bytes]
    others: Matcher


@dataclass(frozen=True, slots=True)
class ReasoningTerms:
    closer: bytes  # Written to end reasoning for the model.
    exits: re.Pattern[bytes]  # Text that would leave reasoning without an answer, as an EOS token would.
    must_close: bool  # Otherwise it is closed for the model only once, and not after a call.
    call_opener: re.Pattern[bytes]
    call_end: re.Pattern[bytes]
    budget: int | None


@dataclass(frozen=True, slots=True)
class Terms:
    """What a request holds its replies to."""

    starts: re.Pattern[bytes]  # Ends wherever a grammar may have begun.
    calls: Grammar | None = None
    enforced: frozenset[str] = frozenset()  # The tools whose arguments are held to `calls`.
    answer: Grammar | None = None
    eager: bool = False  # Whether the grammars apply once reasoning is over, or only once a call opens.
    opening: Matcher | None = None  # Of reasoning, where the model may begin with that.
    reasoning: ReasoningTerms | None = None
    ban: Ban | None = None


class Phase(Enum):
    FREE = auto()  # Any text, while we watch for a grammar's start.
    REASONING = auto()  # Any text, but the turn may not simply end.
    BOUND = auto()  # The model is overruled where it leaves the grammars.
    WATCHED = auto()  # In a call that is the model's own. The grammars follow it, for the calls after it.


class Constraint:
    """Each token is asked about with `allows`, given to `consume`, and its parsed position to `follow`."""

    def __init__(
        self, lexicon: Lexicon, terms: Terms, position: Position, tail: bytes, begun: bytes = b""
    ) -> None:
        """`tail` is the turn so far, and `begun` the content in it."""
        self.phase = Phase.FREE
        self.overruled = 0  # Tokens that were refused, or not read as they were written.
        self._lexicon = lexicon
        self._terms = terms
        self._position = position
        self._recent = tail
        self._due: deque[int] = deque()  # What we have decided to write for the model.
        # While a grammar applies:
        self._grammars = Matchers()
        self._answer: Matcher | None = None
        self._opening: Matcher | None = None
        self._mender: Mender | None = None
        self._held = b""
        self._decided = False  # Whether the held text has been overruled, and so has one reading.
        self._expected: Sequence[int] = ()
        self._missed = False  # Whether the open call went past the point at which a grammar could join it.
        self._left = False  # Whether a call of the model's own has left the grammars: then no answer is owed.
        # About reasoning:
        self._reasoning_tokens = 0
        self._closed_once = False
        self._just_closed = False  # By us, though a parser inside a sketched call cannot see that yet.
        self._sketched_call = False
        self._begin(position, begun)

    def allows(self, token: int) -> bool:
        if forced := self.forced():
            return token == forced[0]  # So the tokens are the same with fill and without.
        if token in self._lexicon.vocabulary.eos:
            return self._may_end()
        piece = self._lexicon.tokens[token]
        if self.phase is Phase.BOUND:
            return self._reading(self._held + piece) is not None
        return not any(self._completes(banned, piece) for banned in self._banned())

    def forced(self) -> Sequence[int]:
        """Tokens that leave the model nothing to say."""
        if self._due or self._held:
            return self._due
        # The model has to write a number itself, for its nearest reading to be known.
        return list(takewhile(lambda token: not _NUMERAL.search(self._lexicon.tokens[token]), self._expected))

    def expected(self) -> Sequence[int]:
        """Tokens that come next, unless the model shows that it meant something else by the last ones."""
        return self._expected

    def overrule(self, refused: int) -> Mask:
        """The tokens to choose from, in place of one that is not allowed."""
        self.overruled += 1
        vocabulary = self._lexicon.vocabulary
        undecided, ends_number = not self.forced(), False
        if undecided and self.phase is Phase.REASONING:
            self._close_reasoning()
        elif undecided and self._mender:
            piece = None if refused in vocabulary.eos else self._lexicon.tokens[refused]
            detour = self._mender.detour(self._held, piece, self._keys())
            self._held, self._expected, ends_number = detour.kept, (), detour.ends_number
            self._due.extend(self._lexicon(detour.forced))
            self._decided = True
        return self.mask(ends_number)

    def mask(self, ends_number: bool = False) -> Mask:
        """The tokens that need no mending. With `ends_number`, none of them makes a number longer."""
        vocabulary = self._lexicon.vocabulary
        allowed = np.zeros(len(vocabulary), np.bool_)
        if forced := self.forced():
            allowed[forced[0]] = True
            return allowed
        for matcher in self._grammars.having(self._held) or self._unbanned():
            allowed |= matcher.mask(self._held)
        if ends_number:
            allowed &= ~self._lexicon.numerals
        allowed[list(vocabulary.eos)] = self._may_end()
        if not allowed.any():
            raise DeadEndError("No token of this model can continue the reply within the request's grammar.")
        return allowed

    def consume(self, token: int) -> list[Piece]:
        """Gives the text that is now settled, which may be more or less than this token's."""
        vocabulary, piece = self._lexicon.vocabulary, self._lexicon.tokens[token]
        as_written = [(vocabulary.pieces[token], token in vocabulary.control_ids)]
        self._recent = self._recent[-_RECENT_BYTES:] + piece
        if ours := bool(self._due):
            self._due.popleft()
        if not self._grammars:
            return as_written
        decided = self._release(len(self._held)) if self._decided else []
        text, self._decided = self._held + piece, False
        if self.phase is Phase.WATCHED and not self._grammars.accepts(text):
            held, self._missed, self._left = self._lexicon.pieces(self._held), True, True
            self._unbind()
            return held + as_written
        if (reading := text if self._grammars.accepts(text) else self._reading(text)) is None:
            raise MatcherError(f"Token {token} is outside the reply's grammar.")
        self.overruled += reading != text
        self._held = reading
        return decided + self._release(len(reading) if ours else self._settled_bytes())

    def follow(self, position: Position) -> None:
        """`position` is the parser's, once it has read what `consume` gave."""
        self._position = position
        if self._grammars:
            self._follow_grammars(position)
        elif not self._due:
            self._follow_text(position)

    def finish(self, ended: bool) -> list[Piece]:
        """The held text. `ended` says that the model has ended its turn."""
        held, self._held = self._held, b""
        reading = (self._mender and ended and self._mender.ending(held)) or held
        self.overruled += reading != held
        return self._lexicon.pieces(reading)

    def _begin(self, position: Position, begun: bytes) -> None:
        terms = self._terms
        if not (terms.eager and position.section is Section.CONTENT):
            self._follow_text(position)
        elif begun and not terms.answer:  # Some calls are known for calls only at the start of a line.
            self._due.extend(self._lexicon(b"\n"))
        else:
            self._opening = terms.opening and terms.opening.after(b"")
            self._bind([begun])

    def _settled_bytes(self) -> int:
        """How much of the held text has only one reading. That is all of it, once it finishes the calls."""
        held, mender = self._held, self._mender
        if not mender or (size := mender.undecided_from(held)) == len(held):
            return len(held)
        return len(held) if self._answer not in self._grammars and mender.is_finished(held) else size

    def _release(self, size: int) -> list[Piece]:
        text, self._held = self._held[:size], self._held[size:]
        self._grammars.consume(text)
        return self._lexicon.pieces(text)

    def _reading(self, text: bytes) -> bytes | None:
        if self._mender:
            return self._mender.reading(text, self._keys())
        return text if self._grammars.accepts(text) else None

    def _keys(self) -> tuple[str, ...]:
        """The call's arguments so far. The end of the last one's value may be among the held text."""
        keys, key = self._position.keys, self._position.key
        return keys if key is None else (*keys, key)

    def _may_end(self) -> bool:
        if self._mender:
            return self._mender.ending(self._held) is not None
        if self.phase is Phase.BOUND:
            return self._grammars.is_complete(self._held)
        return not self._owes_answer()

    def _owes_answer(self) -> bool:
        terms = self._terms.reasoning
        if self.phase is not Phase.REASONING or not terms:
            return False
        # A call that ends the turn inside reasoning is real. Closing the reasoning would void it.
        ends_with_call = self._sketched_call and terms.call_end.search(self._recent[-_MARKER_BYTES:])
        return terms.must_close or not (self._closed_once or ends_with_call)

    def _banned(self) -> list[re.Pattern[bytes]]:
        ban, reasoning = self._terms.ban, self._terms.reasoning
        return [
            *([ban.text] if ban else []),
            *([reasoning.exits] if reasoning and self._owes_answer() else []),
        ]

    def _completes(self, banned: re.Pattern[bytes], piece: bytes) -> bool:
        before = self._recent[-_MARKER_BYTES:]
        return any(match.end() > len(before) for match in banned.finditer(before + piece))

    def _unbanned(self) -> list[Matcher]:
        recent = self._recent[-_MARKER_BYTES:].decode(errors="ignore").encode()
        others = self._terms.ban.others if self._terms.ban else None
        matcher = others and (others.after(recent) or others.after(b""))
        return [matcher] if matcher else []

    def _follow_text(self, position: Position) -> None:
        """Watch free text for the point at which something applies."""
        terms, in_reasoning = self._terms, position.section is Section.REASONING
        self._just_closed &= in_reasoning
        self._missed &= position.tool is not None
        was_reasoning = self.phase is Phase.REASONING
        self.phase = Phase.REASONING if in_reasoning and not self._just_closed else Phase.FREE
        if self.phase is Phase.REASONING:
            self._reasoning_tokens += was_reasoning
            self._follow_reasoning()
        elif terms.eager and not self._left:
            self._bind([*self._beginnings(), b""])
        elif terms.calls and position.section is Section.CALL and position.proven and not self._missed:
            self._bind(self._beginnings())
            self._missed = not self._grammars and position.tool is not None

    def _follow_reasoning(self) -> None:
        if not (terms := self._terms.reasoning):
            return
        self._sketched_call |= bool(terms.call_opener.search(self._recent[-2 * _MARKER_BYTES :]))
        end = self._recent[-3:]
        inside_character = codecs.utf_8_decode(end, "ignore", False)[1] < len(end)
        if terms.budget is not None and self._reasoning_tokens >= terms.budget and not inside_character:
            self._close_reasoning()

    def _close_reasoning(self) -> None:
        if not (terms := self._terms.reasoning):
            return
        marker = terms.closer.lstrip()
        begun = next((n for n in range(len(marker) - 1, 0, -1) if self._recent.endswith(marker[:n])), 0)
        self._due.extend(self._lexicon(marker[begun:] if begun else terms.closer))
        self._closed_once = self._just_closed = True

    def _follow_grammars(self, position: Position) -> None:
        terms, grammars = self._terms, self._grammars
        if position.section is Section.REASONING and self._opening in grammars:
            self._unbind()
            return self._follow_text(position)
        # A model that was overruled has lost its place, and might write the rest of its call as text.
        if not (terms.eager or self.overruled or position.tool or self._held) and grammars.is_complete(b""):
            return self._unbind()
        if position.tool and position.proven:  # What reads as a call is no answer, though it may fit both.
            grammars[:] = [matcher for matcher in grammars if matcher is not self._answer] or grammars
        return self._choose_hold(position)

    def _choose_hold(self, position: Position) -> None:
        """How firmly the text is held from here, and by whose markup its slips are mended."""
        terms, grammars = self._terms, self._grammars
        answering = self._answer in grammars
        # Until it is named, a call is only markup. After an undeclared name the parser proves nothing.
        undeclared = position.section is Section.CALL and not (position.proven or terms.eager)
        is_own = (position.tool or undeclared) and position.tool not in terms.enforced and not answering
        self.phase = Phase.WATCHED if is_own else Phase.BOUND
        grammar = terms.answer if answering else terms.calls if position.tool in terms.enforced else None
        if not (grammar and grammar.marks):
            self._mender = None
        elif not self._mender or self._mender.marks is not grammar.marks:
            self._mender = Mender(grammars, grammar.marks, grammar.numbers)
        ways = [] if is_own else grammars.having(self._held)
        self._expected = commonprefix([matcher.forced(self._held) for matcher in ways]) if ways else ()

    def _beginnings(self) -> list[bytes]:
        return [self._recent[match.end() :] for match in self._terms.starts.finditer(self._recent)]

    def _bind(self, beginnings: Iterable[bytes]) -> None:
        """Start the grammars that have the first of these texts that any of them has."""
        terms = self._terms
        for text in beginnings:
            self._answer = terms.answer.matchers[0].after(text) if terms.answer else None
            calls = [matcher.after(text) for matcher in terms.calls.matchers] if terms.calls else []
            if fitting := [matcher for matcher in (*calls, self._answer) if matcher]:
                self._grammars = Matchers([*fitting, *filter(None, [self._opening])], text)
                return self._choose_hold(self._position)
        return None

    def _unbind(self) -> None:
        self.phase, self._grammars, self._mender, self._opening = Phase.FREE, Matchers(), None, None
        self._held, self._recent, self._expected = b"", b"", ()
