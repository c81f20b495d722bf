"""A job from its arrival to its end, whether it waits or runs."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.server.reply.constraint import DeadEndError
from mlx_fill.server.reply.job import Job
from mlx_fill.server.reply.reply import Reply
from mlx_fill.server.values.faults import trace_without_text
from mlx_fill.server.values.generation import Update

logger = logging.getLogger(__name__)


class Request:
    def __init__(
        self, job: Job, vocabulary: Vocabulary, cancelled: threading.Event, arrival: int, background: bool
    ) -> None:
        self.job = job
        self.reply = Reply(job, vocabulary)
        self.cancelled = cancelled
        self.arrival = arrival  # Counts up, so the lowest is the oldest.
        self.background = background  # Nobody waits for it.
        self.failed = False
        self.marks = dict(job.input.marks)  # Prompt positions that are still to get a checkpoint.

    @property
    def length(self) -> int:
        """Of the prompt and the reply so far."""
        return len(self.job.input.ids) + len(self.reply.written)

    @property
    def over(self) -> bool:
        return self.failed or self.reply.finish is not None or self.cancelled.is_set()

    def ids(self, start: int = 0, end: int | None = None) -> np.ndarray:
        return self._with_reply(self.job.input.ids, start, self.length if end is None else end)

    def keys(self, end: int | None = None) -> np.ndarray:
        return self._with_reply(self.job.input.keys, 0, self.length if end is None else end)

    def send(self) -> None:
        """Deliver what the reply has gained."""
        if not self.failed:
            with self.contained():
                self.reply.send()

    def fail(self, message: str, grammar_failed: bool = False) -> None:
        if not self.failed:
            self.failed = True
            self.job.deliver(Update(self.job.choice, error=message, grammar_failed=grammar_failed))

    @contextmanager
    def contained(self) -> Iterator[None]:
        """A fault in one request's parser, grammar or sampler is that request's alone."""
        try:
            yield
        except DeadEndError as error:
            self.fail(str(error), grammar_failed=True)
        except Exception as error:
            logger.error("A reply failed: %s", trace_without_text(error))
            self.fail(f"Generation failed: {error}")

    def _with_reply(self, prompt: np.ndarray, start: int, end: int) -> np.ndarray:
        written = self.reply.written[max(0, start - len(prompt)) : max(0, end - len(prompt))]
        return np.concatenate([prompt[start:end], np.array(written, np.int32)])
