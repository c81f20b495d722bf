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
import mlx.nn as nn

from mlx_fill.configs.curves import MAC_CURVES
from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import EngineSettings
from mlx_fill.fill import planner
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.server.engine import loading
from mlx_fill.server.engine.admission import Admission
from mlx_fill.server.engine.disk import DiskCache
from mlx_fill.server.engine.draft import Draft
from mlx_fill.server.engine.guessing import Guessing
from mlx_fill.server.engine.job import Load, QueueFullError, Update
from mlx_fill.server.engine.model import Model
from mlx_fill.server.engine.reply import Job
from mlx_fill.server.engine.scheduler import Scheduler
from mlx_fill.server.engine.sequence import Sequence

logger = logging.getLogger(__name__)

_IDLE_S = 0.2  # The quiet after which caches are written to disk.
_DRAFT_SHARE = 0.2  # Of the cache budget.
_PADDING_TOKENS = 512  # Models with one tokenizer pad their logits differently.
_STOPPED = "The engine has stopped."


@dataclass(frozen=True, slots=True)
class Weights:
    module: nn.Module
    key: str = ""  # Names the weights in the cache folder.
    draft: nn.Module | None = None
    make_model: Callable[[nn.Module, int | None], Model] = Model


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
        self._disk: DiskCache | None = None
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._main, args=(load, ready), name="engine", daemon=True)
        self._thread.start()
        ready.result()

    @property
    def width(self) -> int:
        """The number of logits."""
        return self._model.width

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

    def _main(self, load: Callable[[], Weights], ready: Future[None]) -> None:
        try:
            self._scheduler = self._build(load())
            ready.set_result(None)
            self._serve()
        except BaseException as error:
            if not ready.done():
                ready.set_exception(error)
            else:
                logger.exception("The engine cannot go on.")
        finally:
            self._shut_down()

    def _build(self, weights: Weights) -> Scheduler:
        settings = self._settings
        self._model = model = weights.make_model(weights.module, settings.kv_bits)
        budget = loading.claim_memory(settings)
        guessing = None
        if settings.fill == "all" and model.undoes:
            draft_bytes = 0 if weights.draft is None else int(budget * _DRAFT_SHARE)
            guessing, budget = self._build_guessing(weights.draft, draft_bytes), budget - draft_bytes
        elif weights.draft is not None:
            raise UserError("--draft-model is of no use: this architecture cannot undo wrong guesses.")
        self.capacity_tokens = model.tokens_within(budget)  # The longest sequence that fits.
        if self.capacity_tokens < 2:
            raise UserError("No memory is left for a prompt: use a smaller model, or set --memory-gb.")
        if settings.cache_dir:
            self._disk = DiskCache(
                settings.cache_dir.expanduser(), weights.key, int(settings.cache_dir_gb * loading.GB), model
            )
        admission = Admission(model, budget, settings.max_batch, self._disk)
        self._load = admission.load()
        return Scheduler(model, admission, settings.prefill_chunk, guessing)

    def _build_guessing(self, draft_module: nn.Module | None, draft_bytes: int) -> Guessing:
        curve = MAC_CURVES.get(self._settings.cost_curve or "")
        seconds = loading.time_passes(self._model, (1,) if curve else planner.WIDTHS)
        costs = planner.FixedCosts(curve) if curve else planner.MeasuredCosts(seconds)
        if draft_module is None:
            return Guessing(costs, None)
        small = Model(draft_module)
        if abs(small.width - self.width) > _PADDING_TOKENS:
            raise UserError(f"The draft model has {small.width} tokens and the model has {self.width}.")
        # Half of its memory keeps finished conversations, and half is left to running ones.
        return Guessing(
            costs, Draft(small, draft_bytes // 2, seconds[0], loading.time_passes(small, (1,))[0])
        )

    def _serve(self) -> None:
        scheduler, unsaved = self._scheduler, False
        while True:
            while not (scheduler.busy and self._inbox.empty()):
                try:
                    if not self._accept(self._inbox.get(timeout=_IDLE_S if unsaved else None)):
                        return
                except queue.Empty:
                    unsaved = self._disk is not None and self._disk.write_next(
                        scheduler.admission.prefixes.entries
                    )
            try:
                scheduler.step()
            except Exception as error:
                logger.exception("A pass failed.")
                scheduler.fail_step(f"The model failed: {error}")
                loading.time_passes(self._model, ())  # If even this raises, the engine is past saving.
            self._load, unsaved = scheduler.admission.load(), self._disk is not None

    def _accept(self, submission: _Submission | None) -> bool:
        if submission is None:
            return False
        for job in submission.jobs:
            try:
                self._scheduler.add(Sequence(job, submission.cancelled, self._model, submission.vocabulary))
            except Exception as error:
                logger.exception("A reply could not start.")
                _refuse([job], f"Generation failed: {error}")
        with self._lock:
            self._unread -= len(submission.jobs)
            self._load = self._scheduler.admission.load()
        return True

    def _refuse_all(self, message: str) -> None:
        with self._lock:
            if hasattr(self, "_scheduler"):
                admission = self._scheduler.admission
                for sequence in [*admission.running, *admission.waiting]:
                    sequence.fail(message)
            with suppress(queue.Empty):
                while True:
                    _refuse(submission.jobs if (submission := self._inbox.get_nowait()) else (), message)
            self._open = False

    def _shut_down(self) -> None:
        self._refuse_all(_STOPPED)
        if self._disk:
            self._disk.close(self._scheduler.admission.prefixes.entries)
        mx.synchronize()
        mx.clear_streams()


def _refuse(jobs: Many[Job], message: str) -> None:
    for job in jobs:
        job.deliver(Update(job.choice, error=message))
