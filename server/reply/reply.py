"""One choice's reply as it grows: which token comes next, what it means, and when it is over."""

import codecs
from collections import deque
from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal

from mlx_fill.fill.guess import Appetite, Draft, Guess
from mlx_fill.fill.sources.guesser import MAX_WIDTH
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.events import CallEnd, Event, Section
from mlx_fill.server.reply.constraint import Piece
from mlx_fill.server.reply.job import Job
from mlx_fill.server.values.generation import Finish, Origin, Tally, Token, Update


class Reply:
    def __init__(self, job: Job, vocabulary: Vocabulary) -> None:
        self.job = job
        self.vocabulary = vocabulary
        self.written: list[int] = []
        self.tally = Tally(prompt_tokens=len(job.input.ids))
        self.position = job.parser.position
        self.finish: Finish | None = None
        self.due: deque[int] = deque()  # Asserted tokens that are not yet written.
        self._expected: Sequence[int] = ()  # What a row or the grammar says follows those, to be verified.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._events: list[Event] = []
        self._tokens: list[Token] = []
        self._called = False
        self._finish_sent = False
        self._drafter = ""  # The source that drafts for this reply, once it has.

    @property
    def room(self) -> int:
        return (self.job.limits.max_tokens or 0) - len(self.written)

    def begin(self) -> None:
        self._look_ahead()
        self.write_due()

    def propose(self, appetite: Appetite) -> Guess:
        return self.job.filler.propose(self.position, appetite, self._expected).cut(max(self.room - 1, 0))

    def join(self, draft: Draft, proposed: Guess) -> Guess:
        """Drafted tokens count as guessed whether or not a pass checks them, since they were paid for."""
        self._drafter = draft.source
        self.tally.guessed[draft.source] = self.tally.guessed.get(draft.source, 0) + len(draft.tokens)
        return self.job.filler.join(draft, proposed).cut(min(self.room, MAX_WIDTH) - 1)

    def write(self, token: Token) -> None:
        self.written.append(token.id)
        self.tally.completion_tokens += 1
        self.tally.reasoning_tokens += self.position.section is Section.REASONING
        if token.origin == "asserted":
            self.due.popleft()
            self.tally.asserted += 1
        if token.id in self.vocabulary.eos:
            self._end("stop")
            return
        self._tokens.append(token)
        job = self.job
        as_written = [(token.piece, token.id in self.vocabulary.control_ids)]
        events = self._parse(job.constraint.consume(token.id) if job.constraint else as_written)
        self.position = job.parser.position
        job.filler.advance(token.id, events, self.position)
        if job.parser.ended or (job.single_call and self._called):
            self._end("stop")
        elif not self.room:
            self._end("length")
        else:
            if job.constraint:
                job.constraint.follow(self.position)
            self._look_ahead()

    def write_due(self) -> None:
        """Asserted tokens need no logits, unless their log probabilities are wanted."""
        while self.due and self.room and self.job.sampling.top_logprobs is None:
            self.write(Token(self.due[0], self.vocabulary.pieces[self.due[0]], "asserted"))

    def count_guess(self, guess: Guess, origins: Sequence[Origin]) -> None:
        """`origins` are those of the tokens that were written in the guess's place."""
        guessed, accepted = self.tally.guessed, self.tally.accepted
        for source, origin in zip_longest(guess.sources, origins[: len(guess.sources)]):
            if origin != "asserted" and source != self._drafter:
                guessed[source] = guessed.get(source, 0) + 1
            if origin == "guessed":
                accepted[source] = accepted.get(source, 0) + 1

    def end_unwritten(self) -> None:
        """For a request that only wants its prompt cached."""
        self._end("length")

    def send(self) -> None:
        if not self._finish_sent and (self._events or self._tokens or self.finish):
            self._finish_sent = self.finish is not None
            update = Update(self.job.choice, tuple(self._events), tuple(self._tokens), self.finish)
            self._events, self._tokens = [], []
            self.job.deliver(update)

    def _look_ahead(self) -> None:
        job, constraint = self.job, self.job.constraint
        if not self.due:
            row = job.filler.ahead(self.written, self.position)
            self.due.extend(row.ids[: row.markup])
            self._expected = row.ids
            if constraint and job.asserts and not self.due:
                self.due.extend(list(constraint.forced())[:1])
                self._expected = constraint.expected() or row.ids
        if not self.due:
            return
        if job.sampling.logit_bias.get(self.due[0], 0) < 0 or (
            constraint and not constraint.allows(self.due[0])
        ):
            self.due.clear()
            self._expected = ()

    def _parse(self, pieces: Sequence[Piece]) -> list[Event]:
        parser, events = self.job.parser, []
        for piece, is_control in pieces:
            if is_control:
                events += self._flush_bytes() + parser.feed(piece.decode(), special=True)
            else:
                events += parser.feed(self._decoder.decode(piece))
        return self._note(events)

    def _flush_bytes(self) -> list[Event]:
        unfinished = self._decoder.decode(b"", final=True)
        return self.job.parser.feed(unfinished) if unfinished else []

    def _note(self, events: Sequence[Event]) -> list[Event]:
        """Keep the events that the client is to get, and return them."""
        start = len(self._events)
        for event in events:
            if self.job.single_call and self._called:
                break
            self._events.append(event)
            self._called |= isinstance(event, CallEnd) and event.complete
        return self._events[start:]

    def _end(self, cause: Literal["stop", "length"]) -> None:
        parser, constraint = self.job.parser, self.job.constraint
        events = self._parse(constraint.finish(ended=cause == "stop")) if constraint else []
        events += self._note(self._flush_bytes() + parser.finish(truncated=cause == "length"))
        self.job.filler.finish(events)
        self.due.clear()
        self.tally.overruled = constraint.overruled if constraint else 0
        broken_call = any(isinstance(event, CallEnd) and not event.complete for event in events)
        reason = (
            "length"
            if broken_call and parser.stopped
            else "tool_calls"
            if self._called and cause == "stop"
            else cause
        )
        self.finish = Finish(reason, self.tally, parser.stopped)
