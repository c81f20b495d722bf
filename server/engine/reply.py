"""One choice's reply as it grows: which token comes next, what it means, and when it is over. No MLX."""

import codecs
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from mlx_fill.fill.filler import Filler
from mlx_fill.fill.guess import Appetite, Guess
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers import Parser
from mlx_fill.parsers.events import CallEnd, Event, Position, Section
from mlx_fill.server.engine.job import Finish, Limits, Mark, Sampling, Tally, Token, Update


class Constraint(Protocol):
    """Which tokens are legal next. A failure raises, and fails that reply alone."""

    def allows(self, token: int) -> bool:
        """Asked about every sampled token, so that a mask is needed only when the model strays."""

    def mask(self) -> NDArray[np.bool_]: ...

    def consume(self, token: int, position: Position) -> None:
        """`position` is the parser's, after this token. EOS is never consumed."""

    def forced(self) -> Sequence[int]:
        """Tokens that every legal continuation begins with."""


@dataclass(frozen=True, slots=True)
class Job:
    prompt: Sequence[int]
    marks: Mapping[int, Mark]
    choice: int
    sampling: Sampling  # With the defaults filled in.
    limits: Limits  # `max_tokens` is set, and fits the context.
    parser: Parser
    filler: Filler
    constraint: Constraint | None
    asserts: bool  # Whether the constraint's forced tokens skip their passes.
    deliver: Callable[[Update], None]


class Reply:
    def __init__(self, job: Job, vocabulary: Vocabulary) -> None:
        self.job = job
        self._vocabulary = vocabulary
        self.written: list[int] = []
        self.tally = Tally(prompt_tokens=len(job.prompt))
        self.position = job.parser.position
        self.finish: Finish | None = None
        self.due: deque[int] = deque()  # Asserted tokens that are not yet written.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._events: list[Event] = []
        self._tokens: list[Token] = []
        self._called = False

    @property
    def room(self) -> int:
        return (self.job.limits.max_tokens or 0) - len(self.written)

    def begin(self) -> None:
        self._look_ahead()
        self.write_due()

    def propose(self, appetite: Appetite) -> Guess:
        return self.job.filler.propose(self.position, appetite).cut(max(self.room - 1, 0))

    def allows(self, token: int) -> bool:
        return self.job.constraint is None or self.job.constraint.allows(token)

    def write(self, token: Token) -> None:
        self.written.append(token.id)
        self.tally.completion_tokens += 1
        self.tally.reasoning_tokens += self.position.section is Section.REASONING
        if token.origin == "asserted":
            self.due.popleft()
            self.tally.asserted += 1
        if token.id in self._vocabulary.eos:
            self._end("stop")
            return
        self._tokens.append(token)
        parser = self.job.parser
        if token.id in self._vocabulary.control_ids:
            events = self._flush_bytes() + parser.feed(token.piece.decode(), special=True)
        else:
            events = parser.feed(self._decoder.decode(token.piece))
        self._note(events)
        self.position = parser.position
        self.job.filler.advance(token.id, events, self.position)
        if parser.ended:
            self._end("stop")
        elif not self.room:
            self._end("length")
        else:
            if self.job.constraint:
                self.job.constraint.consume(token.id, self.position)
            self._look_ahead()

    def write_due(self) -> None:
        """Asserted tokens need no logits, unless their log probabilities are wanted."""
        while self.due and self.room and self.job.sampling.top_logprobs is None:
            self.write(Token(self.due[0], self._vocabulary.pieces[self.due[0]], "asserted"))

    def end_unwritten(self) -> None:
        """For a request that only wants its prompt cached."""
        self._end("length")

    def send(self) -> None:
        if self._events or self._tokens or self.finish:
            update = Update(self.job.choice, tuple(self._events), tuple(self._tokens), self.finish)
            self._events, self._tokens = [], []
            self.job.deliver(update)

    def _look_ahead(self) -> None:
        job = self.job
        if not self.due:
            rows = job.filler.asserted(self.written, self.position) if self.written else ()
            forced = job.constraint.forced() if job.constraint and job.asserts and not rows else ()
            self.due.extend(rows or forced)
        if self.due and (job.sampling.logit_bias.get(self.due[0], 0) < 0 or not self.allows(self.due[0])):
            self.due.clear()

    def _flush_bytes(self) -> list[Event]:
        unfinished = self._decoder.decode(b"", final=True)
        return self.job.parser.feed(unfinished) if unfinished else []

    def _note(self, events: Sequence[Event]) -> None:
        self._events += events
        self._called |= any(isinstance(event, CallEnd) and event.complete for event in events)

    def _end(self, cause: Literal["stop", "length"]) -> None:
        parser = self.job.parser
        events = self._flush_bytes() + parser.finish(truncated=cause == "length")
        self._note(events)
        self.job.filler.finish(events)
        self.due.clear()
        cut_call = any(isinstance(event, CallEnd) and not event.complete for event in events)
        reason = "length" if cut_call else "tool_calls" if self._called and cause == "stop" else cause
        self.finish = Finish(reason, self.tally, parser.stopped)
