"""Stands for a chat model's engine, loaded or not. Jobs that find it unloaded wait here."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.server.engine.thread import Engine
from mlx_fill.server.models.registry.residency import Residency
from mlx_fill.server.models.registry.slots import Slot
from mlx_fill.server.reply.job import Job
from mlx_fill.server.values.generation import Load, QueueFullError, Update
from mlx_fill.server.values.listing import ModelLoadError

Cancel = Callable[[], None]


class SwappedEngine:
    def __init__(self, residency: Residency, slot: Slot[Engine], width: int, capacity_tokens: int) -> None:
        self._residency = residency
        self._slot = slot
        self.width = width
        self.capacity_tokens = capacity_tokens

    def healthy(self) -> bool:
        """An engine that has stopped does not count if it is about to be replaced."""
        engine = self._slot.resident
        return engine is None or engine.healthy() or self._slot.has_stopped(engine)

    def load(self) -> Load:
        load = engine.load() if (engine := self._slot.resident) else Load()
        return replace(load, waiting=load.waiting + self._residency.waiting_jobs(self._slot))

    def submit(self, jobs: Sequence[Job], vocabulary: Vocabulary) -> Cancel:
        """Returns at once. Raises `QueueFullError` or `ModelLoadError`."""
        claim = self._residency.claim(self._slot, len(jobs))
        unfinished = {job.choice for job in jobs}
        submitted: Future[Cancel] = Future()

        def deliver(job: Job, update: Update) -> None:
            if update.finish or update.error is not None:
                unfinished.discard(job.choice)
                if not unfinished:
                    claim.release()
            job.deliver(update)

        def hand_over(ready: Future[Engine]) -> None:
            watched = [replace(job, deliver=partial(deliver, job)) for job in jobs]
            try:
                submitted.set_result(ready.result().submit(watched, vocabulary))
            except (ModelLoadError, QueueFullError) as error:
                for job in watched:
                    job.deliver(Update(job.choice, error=str(error)))

        def cancel() -> None:
            submitted.add_done_callback(lambda done: done.result()())
            claim.release()

        claim.ready.add_done_callback(hand_over)
        return cancel

    def close(self) -> None:
        """Nothing: the residency unloads the engine."""
