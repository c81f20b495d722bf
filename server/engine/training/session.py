"""One run of `mlx-fill train-head`: shares its time between writing replies and learning from them."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.configs.errors import UserError
from mlx_fill.server.engine.heads.distilled import DistilledConfig, DistilledHead
from mlx_fill.server.engine.heads.target import Target
from mlx_fill.server.engine.training.learner import Learner, acceptance
from mlx_fill.server.engine.training.replies import KEPT_PROMPT_TOKENS, REPLY_TOKENS, Example, Writer

PromptSource = Callable[[int], Sequence[Sequence[int]]]  # Gives at most so many, and at least one.

_MAX_WIDTH = 1024  # Minutes of replies cannot fill a wider layer, and it would slow every draft.
_HEAD_SIZE = 64
_TOKENS = 4096
_HELD_OUT_REPLIES = 16
_FIRST_BATCH, _MAX_BATCH = 16, 256
_TEMPERATURES = (0.0, 0.7)  # Sampled replies vary more, and greedy ones are what most guesses must match.
_WRITING_SHARE = 0.8  # Of the time. The rest only learns, at a falling rate.
_EPOCHS = 3  # Writing stops sooner if the rest of the time would not go through the replies so often.
_MAX_EPOCHS = 10  # Beyond this, a head only learns its replies by heart.
_WARM_UP_STEPS = 4
_FINISH_SHARE = 0.02  # Of the time, for the last measurement.


@dataclass(frozen=True, slots=True)
class TrainingProgress:
    seconds: float
    tokens: int  # That the model has written.
    learning: bool  # Or else writing.
    acceptance: Sequence[float]  # Of the head that was last saved.


@dataclass(frozen=True, slots=True)
class Task:
    name: str
    eos: Collection[int]
    prompts: PromptSource
    held_out: PromptSource
    folder: Path
    seconds: float
    memory_bytes: int  # For the batch's caches and the kept replies, half each.


class Session:
    """Learning follows each batch of replies, so that there is a head to keep whenever it is stopped."""

    def __init__(
        self,
        module: nn.Module,
        task: Task,
        report: Callable[[TrainingProgress], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`report` is called after every pass, and stops the run by returning False."""
        self._task, self._report, self._clock, self._began = task, report, clock, clock()
        mx.random.seed(0)
        target = Target.of(module)
        self._writer = Writer(target, task.eos)
        self._head = DistilledHead(target, _shape(task.name, target, self._writer.logit_scale))
        self._learner = Learner(self._head, Random(0), task.memory_bytes // 2)
        self._held_out: list[Example] = []
        self._written = 0
        self._learning_seconds = 0.0
        self._stopped = False

    def run(self) -> TrainingProgress:
        """Raises `UserError` if it ends before there is a head."""
        seconds = self._task.seconds
        self._held_out = self._write(self._task.held_out(_HELD_OUT_REPLIES), (0.0,), until=0.15 * seconds)
        count = _FIRST_BATCH
        while not self._stopped and (began := self._elapsed()) < (until := self._writing_ends()):
            replies = self._write(self._task.prompts(count), _TEMPERATURES, until)
            if replies and not self._stopped:
                self._learn_once(replies)
            # A batch that is cut short teaches only how replies begin, so it is sized to the time left.
            fitting = len(replies) * (self._writing_ends() - self._elapsed()) / (self._elapsed() - began)
            count = max(_FIRST_BATCH, min(int(fitting), 4 * count, _MAX_BATCH))
        if not self._learner.steps:
            why = "It was stopped" if self._stopped else "The time ran out"
            raise UserError(f"{why} before the model had written enough to learn from. No head was saved.")
        self._settle(until=(1 - _FINISH_SHARE) * seconds)
        self._save()
        return self._progress(learning=True)

    def _write(
        self, prompts: Sequence[Sequence[int]], temperatures: Sequence[float], until: float
    ) -> list[Example]:
        def goes_on(written: int) -> bool:
            self._written += written
            return self._goes_on(learning=False) and self._elapsed() < until

        each = self._writer.sequence_bytes(max(map(len, prompts)))
        prompts = prompts[: max(1, self._task.memory_bytes // 2 // each)]
        heats = [temperatures[number % len(temperatures)] for number in range(len(prompts))]
        return self._writer.write(prompts, heats, goes_on)

    def _learn_once(self, replies: Sequence[Example]) -> None:
        self._learner.add(replies)
        while True:
            self._step(min(1.0, (self._learner.steps + 1) / _WARM_UP_STEPS))
            goes_on = self._goes_on(learning=True) and self._elapsed() < _WRITING_SHARE * self._task.seconds
            if not (goes_on and self._learner.has_batches):
                break
        self._save()

    def _settle(self, until: float) -> None:
        """Go through all replies again and again, at a rate that falls to 0."""
        learner, began, seen = self._learner, self._elapsed(), self._learner.tokens_seen
        while self._goes_on(learning=True) and (now := self._elapsed()) < until:
            repeats = (learner.tokens_seen - seen) / (_MAX_EPOCHS * learner.tokens)
            if (done := max((now - began) / (until - began), repeats)) >= 1:
                break
            self._step(1 - done)
            if not learner.has_batches:
                self._save()

    def _step(self, rate: float) -> None:
        began = self._clock()
        self._learner.step(rate)
        self._learning_seconds += self._clock() - began

    def _writing_ends(self) -> float:
        learner, seconds = self._learner, self._task.seconds
        if not learner.steps:
            return seconds / 2
        epoch_seconds = self._learning_seconds * learner.tokens / learner.tokens_seen
        return min(_WRITING_SHARE * seconds, seconds - (_EPOCHS - 1) * epoch_seconds)

    def _save(self) -> None:
        self._head.config.acceptance = acceptance(self._head, self._held_out) if self._held_out else []
        try:
            self._head.save(self._task.folder)
        except (OSError, RuntimeError) as error:
            raise UserError(f"Cannot save the head in {self._task.folder}: {error}") from error

    def _goes_on(self, learning: bool) -> bool:
        self._stopped = self._stopped or not self._report(self._progress(learning))
        return not self._stopped

    def _progress(self, learning: bool) -> TrainingProgress:
        return TrainingProgress(self._elapsed(), self._written, learning, self._head.config.acceptance)

    def _elapsed(self) -> float:
        return self._clock() - self._began


def _shape(name: str, target: Target, logit_scale: float) -> DistilledConfig:
    heads = max(1, min(target.hidden_size, _MAX_WIDTH) // _HEAD_SIZE)
    return DistilledConfig(
        model=name,
        width=heads * _HEAD_SIZE,
        heads=heads,
        kv_heads=next(count for count in range(-(-heads // 3), heads + 1) if heads % count == 0),
        mlp_width=heads * _HEAD_SIZE,
        window=KEPT_PROMPT_TOKENS + REPLY_TOKENS,
        tokens=min(_TOKENS, target.vocabulary_size),
        logit_scale=logit_scale,
    )
