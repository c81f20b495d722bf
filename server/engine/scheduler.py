"""The step: one pass in which every running sequence brings a run of tokens."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlx_fill.fill import planner
from mlx_fill.fill.guess import Appetite, Guess
from mlx_fill.fill.guesser import MAX_WIDTH
from mlx_fill.server.engine.admission import Admission
from mlx_fill.server.engine.draft import Draft
from mlx_fill.server.engine.job import Update
from mlx_fill.server.engine.model import UNDO_TOKENS, Model
from mlx_fill.server.engine.sequence import Sequence

logger = logging.getLogger(__name__)

_SHARED_CHUNK = 256  # Prompt tokens in a pass that other streams are waiting on.
_ATTENTION_CELLS = 1 << 25  # Some attention kernels hold a score for each (new token, context token, head).


class Scheduler:
    def __init__(
        self,
        model: Model,
        admission: Admission,
        prefill_chunk: int,
        costs: planner.Costs | None,
        draft: Draft | None,
    ) -> None:
        """Without `costs`, nothing is guessed."""
        self._model = model
        self.admission = admission
        self._prefill_chunk = prefill_chunk
        self._costs = costs if model.undoes else None
        self._draft = draft
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self.admission.running or self.admission.waiting)

    def add(self, sequence: Sequence) -> None:
        with _contained(sequence):
            sequence.reply.begin()
            sequence.reply.send()
            self.admission.waiting.append(sequence)

    def step(self) -> None:
        self._retire()
        running = self.admission.running
        if self.admission.waiting:
            self.admission.admit(lambda: sum(s.backlog - 1 for s in running) < self._prefill_budget())
        widths = self._share_out()
        if not widths:
            return
        guesses = self._guess(widths)
        started = time.perf_counter()
        runs = {
            sequence: sequence.run(width, guesses.get(sequence, Guess()))
            for sequence, width in widths.items()
        }
        logits = self._model.forward(list(runs.values()))
        if ahead := [sequence for sequence in runs if sequence.draw]:
            mx.async_eval([rows for rows in logits if rows.size])

        wanted = []
        for (sequence, run), rows in zip(runs.items(), logits, strict=True):
            with _contained(sequence):
                sequence.keep_marks()
                if not run.rows:
                    wanted += sequence.cache.arrays()
                elif sequence not in ahead or sequence.catch_up():
                    wanted += sequence.sample(rows, guesses.get(sequence, Guess()))
        mx.async_eval(wanted)
        self._send(ahead)

        pipelined = all(s.calm for s in runs) and not self._plan(dict.fromkeys(runs, 1))
        if not pipelined:
            mx.eval(wanted)
        if self._costs and pipelined == bool(ahead):  # Otherwise the time is that of no pass, or of two.
            self._costs.observe(
                sum(run.tokens.size for run in runs.values()), self._context(), time.perf_counter() - started
            )
        if not pipelined:
            drawn = [sequence for sequence in runs if sequence.draw]
            for sequence in drawn:
                with _contained(sequence):
                    sequence.settle()
            self._send(drawn)
        self._housekeep()

    def fail_running(self, message: str) -> None:
        for sequence in self.admission.running:
            fail(sequence, message)
        self._retire()

    def _retire(self) -> None:
        for sequence in self.admission.retire():
            if self._draft:
                self._draft.retire(sequence)

    def _prefill_budget(self) -> int:
        streaming = any(
            sequence.reply.written and sequence.backlog <= MAX_WIDTH for sequence in self.admission.running
        )
        longest = max((sequence.cache.length for sequence in self.admission.running), default=0)
        return min(
            self._prefill_chunk,
            _SHARED_CHUNK if streaming else max(_SHARED_CHUNK, _ATTENTION_CELLS // (longest + 1)),
        )

    def _share_out(self) -> dict[Sequence, int]:
        """Known tokens to feed. Short runs always go; prompts share the budget, oldest first."""
        budget, widths = self._prefill_budget(), {}
        for sequence in self.admission.running:
            if sequence.draw:
                widths[sequence] = 1
            elif sequence.backlog <= min(MAX_WIDTH, self._prefill_chunk):
                widths[sequence] = sequence.chunk(MAX_WIDTH)
            elif budget:
                widths[sequence] = sequence.chunk(budget)
                budget -= widths[sequence]
        return widths

    def _plan(self, widths: dict[Sequence, int]) -> dict[Sequence, Guess]:
        """The guess that each sequence's run should carry, if one pays."""
        # Wanted log probabilities hold back asserted tokens, which then ride along even without guessing.
        curve = self._costs.curve(self._context()) if self._costs else None
        appetite = planner.appetite(curve, len(widths)) if curve else Appetite(1.0, 0)
        offers = {}
        for sequence, width in widths.items():
            undoable = width + MAX_WIDTH <= UNDO_TOKENS or not sequence.cache.stateful
            if self._model.undoes and undoable and width >= sequence.backlog:
                with _contained(sequence):
                    offers[sequence] = sequence.reply.propose(appetite)
                    if curve and self._draft and not sequence.reply.due:
                        offers[sequence] = self._draft.better(offers[sequence], sequence)
        if not any(offer.chances for offer in offers.values()):
            return {}
        chosen = planner.choose_widths(list(offers.values()), sum(widths.values()), curve) if curve else None
        return {
            sequence: offer if sequence.reply.due or not chosen else offer.cut(chosen[number])
            for number, (sequence, offer) in enumerate(offers.items())
            if sequence.reply.due or (chosen and chosen[number])
        }

    def _guess(self, widths: dict[Sequence, int]) -> dict[Sequence, Guess]:
        if any(sequence.draw for sequence in widths):
            return {}
        guesses = {}
        for sequence, guess in self._plan(widths).items():
            with _contained(sequence):
                guesses[sequence] = (
                    self._draft.write(sequence, guess) if self._draft and guess.price else guess
                )
        return guesses

    def _context(self) -> int:
        return sum(sequence.cache.length for sequence in self.admission.running)

    def _send(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if not sequence.failed:
                with _contained(sequence):
                    sequence.reply.send()

    def _housekeep(self) -> None:
        self._steps += 1
        self._retire()
        if self._steps % 128 == 0:
            # State that no logit depends on would otherwise pile up as an unevaluated graph.
            mx.async_eval([sequence.cache.arrays() for sequence in self.admission.running])
            self.admission.make_room()


def fail(sequence: Sequence, message: str) -> None:
    if not sequence.failed:
        sequence.failed = True
        sequence.draw = None
        sequence.reply.job.deliver(Update(sequence.reply.job.choice, error=message))


@contextmanager
def _contained(sequence: Sequence) -> Iterator[None]:
    """A fault in one sequence's parser, grammar, fill or sampler is that sequence's alone."""
    try:
        yield
    except Exception as error:
        logger.exception("A reply failed.")
        fail(sequence, f"Generation failed: {error}")
