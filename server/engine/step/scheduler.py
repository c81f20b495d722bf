"""The step: plan a pass in which every running sequence has a segment, run it, and commit what it gave."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

import mlx.core as mx

from mlx_fill.fill.guess import Guess
from mlx_fill.fill.sources.guesser import MAX_WIDTH
from mlx_fill.parsers.events import Section
from mlx_fill.server.engine.model.model import Model, Output, Segment
from mlx_fill.server.engine.step.admission import Admission
from mlx_fill.server.engine.step.guessing import Guessing
from mlx_fill.server.engine.step.looking import Looking
from mlx_fill.server.engine.step.prefill import Chunking
from mlx_fill.server.engine.step.sequence import Draw, Sequence


@dataclass(frozen=True, slots=True)
class Contribution:
    """What one sequence brings to a pass."""

    start: int  # The position of its first token.
    segment: Segment
    guess: Guess  # The tokens at the segment's end that may be undone.


@dataclass(frozen=True, slots=True)
class Pass:
    """A pass that has been started, and is not yet committed."""

    parts: Mapping[Sequence, Contribution] = field(default_factory=dict)
    outputs: Mapping[Sequence, Output] = field(default_factory=dict)
    draws: Mapping[Sequence, Draw] = field(default_factory=dict)


class Scheduler:
    def __init__(
        self,
        model: Model,
        admission: Admission,
        chunking: Chunking,
        guessing: Guessing | None,
        announce: Callable[[int], None],
    ) -> None:
        """`announce` is told the width of each pass before it runs."""
        self._model = model
        self._admission = admission
        self._chunking = chunking
        self._guessing = guessing
        self._announce = announce
        self._looking = Looking(model.tower, admission, announce) if model.tower else None

    def step(self, in_flight: Pass) -> Pass:
        """Takes the pass that the last step left in flight, if any, and gives the one that this step leaves.

        In plain decoding a pass starts on the last one's tokens before Python has read them, so that the
        device never waits.
        """
        parts = self._plan_ahead(in_flight) if in_flight.draws else self._plan()
        started = time.perf_counter()
        outputs = self._run(parts, at_once=bool(in_flight.draws))
        self._commit(in_flight)
        current = self._draw(parts, outputs, in_flight)
        if in_flight.draws and self._guessing:
            self._guessing.collect(parts)
        if self._may_run_ahead(current):
            if in_flight.draws:
                self._observe_time(parts, started)
            return current
        self._wait_for(current)
        if not in_flight.draws:  # Otherwise the time is that of two passes.
            self._observe_time(parts, started)
        self._commit(current)
        return Pass()

    def _plan(self) -> dict[Sequence, Contribution]:
        chunking, guessing = self._chunking, self._guessing
        short_width = guessing.known_width if guessing else attrgetter("backlog")
        widths = chunking.share_out(self._admission.runnable(), short_width)
        if self._looking:
            widths = self._looking.ready(widths)
        carriers = [sequence for sequence in widths if chunking.can_carry_guess(sequence, widths[sequence])]
        guesses = dict.fromkeys(widths, Guess()) | {s: _awaiting_logprobs(s) for s in carriers}
        if guessing:
            guessing.collect(widths)
            guesses |= guessing.draft(guessing.choose(widths, carriers))
        return {s: Contribution(s.cache.length, s.segment(widths[s], guesses[s]), guesses[s]) for s in widths}

    def _plan_ahead(self, in_flight: Pass) -> dict[Sequence, Contribution]:
        """Each sequence brings its unread token. One that has just joined waits for the next step."""
        return {
            sequence: Contribution(sequence.cache.length, sequence.segment_after(draw), Guess())
            for sequence, draw in in_flight.draws.items()
            if sequence in self._admission.running
        }

    def _run(self, parts: Mapping[Sequence, Contribution], at_once: bool) -> dict[Sequence, Output]:
        if not parts:
            return {}
        self._announce(sum(part.segment.tokens.size for part in parts.values()))
        outputs = dict(
            zip(parts, self._model.forward([part.segment for part in parts.values()]), strict=True)
        )
        if at_once:
            mx.async_eval([output.logits for output in outputs.values()])
        for sequence in self._admission.running:
            if sequence in parts:
                sequence.note_pass(parts[sequence].segment.tokens.size)
            else:
                sequence.passes_missed += 1
        return outputs

    def _draw(
        self, parts: Mapping[Sequence, Contribution], outputs: Mapping[Sequence, Output], last: Pass
    ) -> Pass:
        """Sample wherever the pass has reached a sequence's end, and start all of it on the device."""
        draws, prefilled = {}, []
        for sequence, part in parts.items():
            # A sequence that ran ahead has no use for its logits if another token was written, or more.
            ran_astray = sequence in last.draws and (sequence.backlog or sequence.request.over)
            if not part.segment.logits:
                prefilled += sequence.cache.arrays()
            elif not ran_astray:
                with sequence.request.contained():
                    draws[sequence] = sequence.draw(outputs[sequence].logits, part.guess)
        mx.async_eval(prefilled, [draw.arrays() for draw in draws.values()])
        return Pass(parts, outputs, draws)

    def _may_run_ahead(self, current: Pass) -> bool:
        """Whether the next pass can start before this one's tokens are read, with no fill to lose by it."""
        running = self._admission.running
        if not (running and all(s in current.draws for s in running)):
            return False
        if not all(self._decodes_plainly(sequence, current.draws[sequence]) for sequence in running):
            return False
        return not (self._guessing and self._guessing.choose(dict.fromkeys(running, 1), running))

    def _decodes_plainly(self, sequence: Sequence, draw: Draw) -> bool:
        reply = sequence.reply
        in_markup = reply.position.section is Section.CALL and reply.position.key is None
        # A token that is overruled after the next pass has begun has to be undone.
        is_final = self._model.undoes or not (reply.job.constraint or reply.due)
        return is_final and reply.room > 1 and not (draw.guess.tokens or sequence.copying or in_markup)

    def _wait_for(self, current: Pass) -> None:
        unsampled = [
            sequence.cache.arrays() for sequence, part in current.parts.items() if not part.segment.logits
        ]
        mx.eval(unsampled, [draw.arrays() for draw in current.draws.values()])

    def _observe_time(self, parts: Mapping[Sequence, Contribution], started: float) -> None:
        if self._guessing and parts:
            seconds = time.perf_counter() - started
            self._guessing.observe_pass({s: part.segment.tokens.size for s, part in parts.items()}, seconds)

    def _commit(self, finished: Pass) -> None:
        running = self._admission.running
        for sequence, part in finished.parts.items():
            if sequence not in running:
                continue
            with sequence.request.contained():
                if sequence in finished.draws:
                    sequence.commit(finished.draws[sequence])
                if self._guessing:
                    self._guessing.observe_commit(sequence, part.start, finished.outputs[sequence])
            sequence.request.send()


def _awaiting_logprobs(sequence: Sequence) -> Guess:
    """Asserted tokens whose log probabilities are wanted ride along, like a guess that is sure."""
    reply = sequence.reply
    return Guess(list(reply.due)).cut(max(min(reply.room, MAX_WIDTH) - 1, 0))
