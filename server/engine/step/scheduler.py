"""The step: one pass in which every running sequence brings a run of tokens."""

import time
from collections.abc import Iterable

import mlx.core as mx

from mlx_fill.fill.guess import Guess
from mlx_fill.fill.guesser import MAX_WIDTH
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.step.admission import Admission
from mlx_fill.server.engine.step.guessing import Guessing, Widths
from mlx_fill.server.engine.step.sequence import Sequence

_SHARED_CHUNK = 256  # Prompt tokens in a pass that other streams are waiting on.
_ATTENTION_CELLS = 1 << 25  # Some attention kernels hold a score for each (new token, context token, head).
_TIDY_STEPS = 128


class Scheduler:
    def __init__(
        self, model: Model, admission: Admission, prefill_chunk: int, guessing: Guessing | None
    ) -> None:
        self._model = model
        self._admission = admission
        self._prefill_chunk = prefill_chunk
        self._guessing = guessing
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._admission.running or self._admission.waiting)

    def add(self, sequence: Sequence) -> None:
        with sequence.contained():
            sequence.reply.begin()
            sequence.reply.send()
            self._admission.waiting.append(sequence)

    def step(self) -> None:
        self._retire()
        if self._admission.waiting:
            self._admission.admit(self._has_time)
        if widths := self._share_out():
            self._pass(widths, self._guess(widths))
            self._tidy()

    def fail_step(self, message: str) -> None:
        """After an exception in `step`. With nothing running, it came from starting the next sequence."""
        for sequence in self._admission.running or list(self._admission.waiting)[:1]:
            sequence.fail(message)
        self._retire()

    def _pass(self, widths: Widths, guesses: dict[Sequence, Guess]) -> None:
        started = time.perf_counter()
        runs = {sequence: sequence.run(width, guesses[sequence]) for sequence, width in widths.items()}
        logits = [output.logits for output in self._model.forward(list(runs.values()))]
        if ahead := [sequence for sequence in runs if sequence.draw]:
            mx.async_eval([rows for rows in logits if rows.size])  # It runs while the last tokens are read.

        wanted = []
        for (sequence, run), rows in zip(runs.items(), logits, strict=True):
            with sequence.contained():
                sequence.keep_marks()
                if not run.logits:
                    wanted += sequence.cache.arrays()
                elif sequence not in ahead or sequence.catch_up():
                    wanted += sequence.sample(rows, guesses[sequence])
        mx.async_eval(wanted)
        _send(ahead)

        stays_ahead = self._is_plain(runs)
        if not stays_ahead:
            mx.eval(wanted)
        if self._guessing and stays_ahead == bool(ahead):  # Otherwise the time is that of no pass, or of two.
            self._guessing.observe(
                {s: run.tokens.size for s, run in runs.items()}, time.perf_counter() - started
            )
        if not stays_ahead:
            drawn = [sequence for sequence in runs if sequence.draw]
            for sequence in drawn:
                with sequence.contained():
                    sequence.settle()
            _send(drawn)

    def _is_plain(self, sequences: Iterable[Sequence]) -> bool:
        """Whether the next pass can start before this one's tokens are read, with no fill to lose by it."""
        if not all(sequence.calm for sequence in sequences):
            return False
        return not (self._guessing and self._guessing.plan(dict.fromkeys(sequences, 1)))

    def _guess(self, widths: Widths) -> dict[Sequence, Guess]:
        guesses = {sequence: sequence.awaited(width) for sequence, width in widths.items()}
        if self._guessing and not any(sequence.draw for sequence in widths):
            for sequence, guess in self._guessing.plan(widths).items():
                with sequence.contained():
                    guesses[sequence] = self._guessing.written(sequence, guess)
        return guesses

    def _share_out(self) -> Widths:
        """Known tokens to feed. Short runs always go; prompts share the budget, oldest first."""
        budget, widths = self._prefill_budget(), {}
        for sequence in self._admission.running:
            if sequence.draw:
                widths[sequence] = 1
            elif sequence.backlog <= min(MAX_WIDTH, self._prefill_chunk):
                widths[sequence] = sequence.chunk(MAX_WIDTH)
            elif budget:
                widths[sequence] = sequence.chunk(budget)
                budget -= widths[sequence]
        return widths

    def _has_time(self) -> bool:
        return sum(sequence.backlog - 1 for sequence in self._admission.running) < self._prefill_budget()

    def _prefill_budget(self) -> int:
        running = self._admission.running
        if any(sequence.reply.written and sequence.backlog <= MAX_WIDTH for sequence in running):
            return min(self._prefill_chunk, _SHARED_CHUNK)
        longest = max((sequence.cache.length for sequence in running), default=0)
        return min(self._prefill_chunk, max(_SHARED_CHUNK, _ATTENTION_CELLS // (longest + 1)))

    def _retire(self) -> None:
        for sequence in self._admission.retire():
            if self._guessing:
                self._guessing.retire(sequence)

    def _tidy(self) -> None:
        self._retire()
        self._steps += 1
        if self._steps % _TIDY_STEPS == 0:
            # State that no logit depends on would otherwise pile up as an unevaluated graph.
            mx.async_eval([sequence.cache.arrays() for sequence in self._admission.running])
            self._admission.make_room()


def _send(sequences: Iterable[Sequence]) -> None:
    for sequence in sequences:
        if not sequence.failed:
            with sequence.contained():
                sequence.reply.send()
