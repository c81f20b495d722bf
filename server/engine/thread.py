"""The thread that runs a model. Jobs go in through a queue; updates come out through each job's callback."""

import logging
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Protocol

from mlx_fill.configs.settings import EngineSettings
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.server.engine.assembly import Parts, Weights, assemble
from mlx_fill.server.engine.model import loading
from mlx_fill.server.engine.step.request import Request
from mlx_fill.server.engine.step.scheduler import Pass
from mlx_fill.server.engine.streams import own_streams
from mlx_fill.server.engine.watchdog import Watchdog
from mlx_fill.server.reply.job import Job
from mlx_fill.server.values.generation import Load, QueueFullError, Update

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.2  # The quiet after which next turns are read.
_DISK_POLL_SECONDS = 0.005
_STOPPED = "The engine has stopped."


@dataclass(frozen=True, slots=True)
class _Submission:
    jobs: Sequence[Job]
    vocabulary: Vocabulary
    background: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)


class Runner(Protocol):
    """Takes a model's jobs: an `Engine`, or what stands for one while models are swapped."""

    @property
    def width(self) -> int: ...

    @property
    def capacity_tokens(self) -> int: ...

    def healthy(self) -> bool: ...

    def load(self) -> Load: ...

    def submit(self, jobs: Sequence[Job], vocabulary: Vocabulary) -> Callable[[], None]: ...

    def close(self) -> None: ...


class Engine:
    def __init__(
        self, load: Callable[[], Weights], settings: EngineSettings, room_bytes: int | None = None
    ) -> None:
        """Calls `load` on the new thread, and returns once the engine can generate.

        `room_bytes` is for its caches and activations, if it shares the device with other models.
        """
        self._settings = settings
        self._room_bytes = room_bytes
        self.drafter = ""  # Its description, if there is one.
        self._inbox: queue.SimpleQueue[_Submission | None] = queue.SimpleQueue()  # None closes the engine.
        self._lock = threading.Lock()
        self._open = True
        self.abandoned = False  # Its thread may never end, so only `os._exit` can end the process.
        self._unread = 0  # Jobs in the inbox.
        self._arrivals = count()
        self._load = Load()
        self._parts: Parts | None = None
        self._watchdog = Watchdog(settings.stall_seconds, self._on_stall)
        ready: Future[tuple[int, int]] = Future()
        self._thread = threading.Thread(target=self._main, args=(load, ready), name="engine", daemon=True)
        self._thread.start()
        if ready.exception():
            self._thread.join()  # Python aborts if it exits while another thread is inside MLX.
        self.width, self.capacity_tokens = ready.result()  # The number of logits, and the longest sequence.

    def healthy(self) -> bool:
        return self._open

    def load(self) -> Load:
        return replace(self._load, waiting=self._load.waiting + self._unread)

    def submit(self, jobs: Sequence[Job], vocabulary: Vocabulary) -> Callable[[], None]:
        """Returns the function that cancels the jobs. Raises `QueueFullError`."""
        submission = _Submission(jobs, vocabulary)
        with self._lock:
            load = self.load()
            if load.running + load.waiting + len(jobs) > self._settings.max_batch + self._settings.max_queue:
                raise QueueFullError(f"The queue is full (max_queue is {self._settings.max_queue}).")
            if self._open:
                self._unread += len(jobs)
                self._inbox.put(submission)
            else:
                _refuse(jobs, _STOPPED)
        return submission.cancelled.set

    def close(self) -> None:
        """For the end of the process, which should not wait long for a thread that is stuck."""
        self._watchdog.hurry()
        self.unload()

    def unload(self) -> None:
        """Returns once the model's memory is given back, or its thread is given up."""
        self._inbox.put(None)
        while self._thread.is_alive() and not self.abandoned:
            self._thread.join(0.1)

    def abandon(self, message: str) -> None:
        """Give up from another thread, when the engine's own may be stuck for good."""
        self._refuse_all(message)
        self.abandoned = True

    def _on_stall(self) -> None:
        frame = sys._current_frames().get(self._thread.ident or 0)
        logger.error(
            "The engine has stopped making progress, here:\n%s", "".join(traceback.format_stack(frame))
        )
        self.abandon("The engine has stopped making progress.")

    @own_streams()
    def _main(self, load: Callable[[], Weights], ready: Future[tuple[int, int]]) -> None:
        try:
            self._parts = assemble(load(), self._settings, self._watchdog.expect, self._room_bytes)
            self.drafter = self._parts.drafter
            self._load = self._parts.admission.load()
            ready.set_result((self._parts.model.width, self._parts.capacity_tokens))
            self._serve(self._parts)
        except BaseException as error:
            if not ready.done():
                ready.set_exception(error)
            else:
                logger.exception("The engine cannot go on.")
        finally:
            self._shut_down()

    def _serve(self, parts: Parts) -> None:
        in_flight = Pass()
        while self._read_inbox(parts):
            try:
                in_flight = self._step(parts, in_flight)
            except Exception as error:
                logger.exception("A pass failed.")
                in_flight = Pass()
                # With nothing running, it came from starting the next request.
                for request in [s.request for s in parts.admission.running] or parts.admission.requests[:1]:
                    request.fail(f"The model failed: {error}")
                parts.admission.retire()
                loading.time_passes(parts.model, ())  # If even this raises, the engine is past saving.
            self._load = parts.admission.load()

    def _step(self, parts: Parts, in_flight: Pass) -> Pass:
        self._retire(parts)
        parts.admission.admit()
        in_flight = parts.scheduler.step(in_flight)
        parts.admission.report_progress()
        self._retire(parts)
        parts.admission.audit()
        return in_flight if parts.admission.running else Pass()

    def _retire(self, parts: Parts) -> None:
        for request, entry in parts.admission.retire():
            parts.next_turns.note(request, entry)

    def _read_inbox(self, parts: Parts) -> bool:
        """Accept all that has arrived, and wait until there is work. False once the engine is to close."""
        admission = parts.admission
        while self._open:
            busy = bool(admission.requests)
            self._watchdog.rest()
            try:
                submission = self._inbox.get(timeout=self._patience(parts))
            except queue.Empty:
                self._watchdog.expect()
                if busy:
                    return True
                self._use_idle_time(parts)
                continue
            self._watchdog.expect()
            if submission is None:
                break
            self._accept(submission, parts)
        return False

    def _patience(self, parts: Parts) -> float | None:
        """How long to wait for the inbox before there is something else to do."""
        if parts.admission.requests:
            return _DISK_POLL_SECONDS if parts.admission.waits_for_disk else 0
        return _IDLE_SECONDS if parts.next_turns or parts.disk else None

    def _use_idle_time(self, parts: Parts) -> None:
        parts.admission.balance()  # Entries may have been written since.
        self._load = parts.admission.load()
        if upcoming := parts.next_turns.poll():
            job, vocabulary = upcoming
            self._accept(_Submission([job], vocabulary, background=True), parts)

    def _accept(self, submission: _Submission, parts: Parts) -> None:
        for request in parts.admission.requests:
            if request.background:
                request.cancelled.set()
        vocabulary, cancelled, background = submission.vocabulary, submission.cancelled, submission.background
        arrived = [
            Request(job, vocabulary, cancelled, next(self._arrivals), background) for job in submission.jobs
        ]
        parts.admission.waiting += arrived  # First, so that they get an error if the engine stalls below.
        for request in arrived:
            with request.contained():
                request.reply.begin()
                request.reply.send()
        with self._lock:
            self._unread -= 0 if submission.background else len(submission.jobs)
            self._load = parts.admission.load()

    def _refuse_all(self, message: str) -> None:
        with self._lock:
            self._open = False
            for request in self._parts.admission.requests if self._parts else ():
                request.fail(message)
            with suppress(queue.Empty):
                while True:
                    _refuse(submission.jobs if (submission := self._inbox.get_nowait()) else (), message)

    def _shut_down(self) -> None:
        self._refuse_all(_STOPPED)
        if self._parts:
            self._parts.next_turns.close()
            if self._parts.disk:
                self._parts.disk.close(self._parts.prefixes.entries)
        self._parts = None
        self._watchdog.stop()


def _refuse(jobs: Sequence[Job], message: str) -> None:
    for job in jobs:
        job.deliver(Update(job.choice, error=message))
