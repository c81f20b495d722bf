"""The one thread that owns MLX. Jobs go in through a queue; updates come out through each job's callback."""

import logging
import queue
import threading
from collections.abc import Callable
from collections.abc import Sequence as Many
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace

import mlx.core as mx

from mlx_fill.configs.settings import EngineSettings
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.server.engine.assembly import Parts, Weights, assemble
from mlx_fill.server.engine.model import loading
from mlx_fill.server.engine.step.sequence import Sequence
from mlx_fill.server.reply.reply import Job
from mlx_fill.server.values.generation import Load, QueueFullError, Update

logger = logging.getLogger(__name__)

_IDLE_S = 0.2  # The quiet after which caches are written to disk.
_STOPPED = "The engine has stopped."


@dataclass(frozen=True, slots=True)
class _Submission:
    jobs: Many[Job]
    vocabulary: Vocabulary
    cancelled: threading.Event


class Engine:
    def __init__(self, load: Callable[[], Weights], settings: EngineSettings) -> None:
        """Calls `load` on the new thread, and returns once the engine can generate."""
        self._settings = settings
        self._inbox: queue.SimpleQueue[_Submission | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._open = True
        self._abandoned = False
        self._unread = 0  # Jobs in the inbox.
        self._load = Load()
        self._parts: Parts | None = None
        ready: Future[Parts] = Future()
        self._thread = threading.Thread(target=self._main, args=(load, ready), name="engine", daemon=True)
        self._thread.start()
        if ready.exception():
            self._thread.join()  # Python aborts if it exits while another thread is inside MLX.
        parts = ready.result()
        self.width = parts.model.width  # The number of logits.
        self.capacity_tokens = parts.capacity_tokens

    def healthy(self) -> bool:
        return self._open

    def load(self) -> Load:
        return replace(self._load, waiting=self._load.waiting + self._unread)

    def submit(self, jobs: Many[Job], vocabulary: Vocabulary) -> Callable[[], None]:
        """Returns the function that cancels the jobs. Raises `QueueFullError`."""
        cancelled = threading.Event()
        with self._lock:
            load = self.load()
            if load.running + load.waiting + len(jobs) > self._settings.max_batch + self._settings.max_queue:
                raise QueueFullError(f"The queue is full (max_queue is {self._settings.max_queue}).")
            if self._open:
                self._unread += len(jobs)
                self._inbox.put(_Submission(jobs, vocabulary, cancelled))
            else:
                _refuse(jobs, _STOPPED)
        return cancelled.set

    def close(self) -> None:
        self._inbox.put(None)
        while self._thread.is_alive() and not self._abandoned:
            self._thread.join(0.1)

    def abandon(self, message: str) -> None:
        """Give up from another thread, when the engine's own may be stuck in a pass for good."""
        self._abandoned = True
        self._refuse_all(message)

    def _main(self, load: Callable[[], Weights], ready: Future[Parts]) -> None:
        try:
            self._parts = parts = assemble(load(), self._settings)
            self._load = parts.admission.load()
            ready.set_result(parts)
            self._serve(parts)
        except BaseException as error:
            if not ready.done():
                ready.set_exception(error)
            else:
                logger.exception("The engine cannot go on.")
        finally:
            self._shut_down()

    def _serve(self, parts: Parts) -> None:
        scheduler, disk, unsaved = parts.scheduler, parts.disk, False
        while True:
            while not (scheduler.busy and self._inbox.empty()):
                try:
                    if (submission := self._inbox.get(timeout=_IDLE_S if unsaved else None)) is None:
                        return
                    self._accept(submission, parts)
                except queue.Empty:
                    unsaved = disk is not None and disk.write_next(parts.admission.prefixes.entries)
            try:
                scheduler.step()
            except Exception as error:
                logger.exception("A pass failed.")
                scheduler.fail_step(f"The model failed: {error}")
                loading.time_passes(parts.model, ())  # If even this raises, the engine is past saving.
            self._load, unsaved = parts.admission.load(), disk is not None

    def _accept(self, submission: _Submission, parts: Parts) -> None:
        for job in submission.jobs:
            try:
                parts.scheduler.add(Sequence(job, submission.cancelled, parts.model, submission.vocabulary))
            except Exception as error:
                logger.exception("A reply could not start.")
                _refuse([job], f"Generation failed: {error}")
        with self._lock:
            self._unread -= len(submission.jobs)
            self._load = parts.admission.load()

    def _refuse_all(self, message: str) -> None:
        with self._lock:
            if parts := self._parts:
                for sequence in [*parts.admission.running, *parts.admission.waiting]:
                    sequence.fail(message)
            with suppress(queue.Empty):
                while True:
                    _refuse(submission.jobs if (submission := self._inbox.get_nowait()) else (), message)
            self._open = False

    def _shut_down(self) -> None:
        self._refuse_all(_STOPPED)
        if (parts := self._parts) and parts.disk:
            parts.disk.close(parts.admission.prefixes.entries)
        mx.synchronize()
        mx.clear_streams()


def _refuse(jobs: Many[Job], message: str) -> None:
    for job in jobs:
        job.deliver(Update(job.choice, error=message))
