"""Reads conversations as their next turns will send them, while the engine has nothing else to do.

Many templates drop earlier reasoning once the user speaks again, and so change a whole tool loop's tokens.
"""

import logging
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.server.engine.cache.prefixes import Entry, PrefixCache, best_match
from mlx_fill.server.engine.step.request import Request
from mlx_fill.server.reply.job import Job
from mlx_fill.server.values.faults import trace_without_text

logger = logging.getLogger(__name__)

_MOST_TURNS = 16
_WORTH_READING = 32  # Tokens.


@dataclass(slots=True)
class _Turn:
    finished: Job
    vocabulary: Vocabulary
    entry: weakref.ref[Entry]  # Once it has left the prefix cache, the conversation has gone on without us.
    upcoming: Future[Job | None] | None = None


class NextTurns:
    def __init__(self, prefixes: PrefixCache) -> None:
        self._prefixes = prefixes
        self._turns: deque[_Turn] = deque(maxlen=_MOST_TURNS)
        self._renderer = ThreadPoolExecutor(1, "next-turn")

    def __bool__(self) -> bool:
        return bool(self._turns)

    def note(self, request: Request, entry: Entry) -> None:
        """A request is over. If it is one of ours that was interrupted, it is tried again later."""
        if request.job.next_turn and (request.reply.finish is None) == request.background:
            self._turns.append(_Turn(request.job, request.reply.vocabulary, weakref.ref(entry)))

    def poll(self) -> tuple[Job, Vocabulary] | None:
        """The latest conversation's job, once it is rendered on another thread."""
        while self._turns:
            turn = self._turns[-1]
            if turn.finished.next_turn and turn.entry() in self._prefixes.entries:
                turn.upcoming = turn.upcoming or self._renderer.submit(turn.finished.next_turn)
                if not turn.upcoming.done():
                    return None
            self._turns.pop()
            if job := self._worthwhile(turn):
                return job, turn.vocabulary
        return None

    def close(self) -> None:
        self._turns.clear()
        self._renderer.shutdown(cancel_futures=True)

    def _worthwhile(self, turn: _Turn) -> Job | None:
        if not (turn.upcoming and turn.entry() in self._prefixes.entries):
            return None
        if error := turn.upcoming.exception():
            logger.error("A conversation's next turn could not be rendered: %s", trace_without_text(error))
            return None
        job = turn.upcoming.result()
        unread = len(job.input.keys) - best_match(self._prefixes.entries, job.input.keys).reach if job else 0
        return job if unread >= _WORTH_READING else None
