"""Who runs: starts requests on the longest cached prefix, as memory allows, and keeps what they computed."""

import time
from bisect import insort

import mlx.core as mx

from mlx_fill.server.engine.cache.cache import Cache
from mlx_fill.server.engine.cache.disk import DiskCache, Read
from mlx_fill.server.engine.cache.misses import explain_miss
from mlx_fill.server.engine.cache.prefixes import Entry, Match, PrefixCache, best_match, shared_length
from mlx_fill.server.engine.ledger import HEADROOM_TOKENS, Ledger
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.step.prefill import Chunking
from mlx_fill.server.engine.step.request import Request
from mlx_fill.server.engine.step.sequence import Sequence
from mlx_fill.server.values.generation import Load, Mark

_WORTH_WAITING = 32  # Tokens that another sequence is about to compute.
_AUDIT_TOKENS = HEADROOM_TOKENS // 4  # A sequence grows by less than twice this between two audits.


class Admission:
    """A request is waiting, or its prefix is being read from disk, or it is running as a sequence."""

    def __init__(
        self,
        model: Model,
        ledger: Ledger,
        prefixes: PrefixCache,
        disk: DiskCache | None,
        chunking: Chunking,
        max_batch: int,
    ) -> None:
        self._model = model
        self._ledger = ledger
        self._prefixes = prefixes
        self._disk = disk
        self._chunking = chunking
        self._max_batch = max_batch
        self.waiting: list[Request] = []  # Oldest first.
        self._reading: dict[Request, Read] = {}
        self.running: list[Sequence] = []
        self._prefilling: list[Sequence] = []  # Those of them whose progress is still to be reported.
        # Each sequence's length and checkpoints when the ledger was last balanced.
        self._audited: dict[Sequence, tuple[int, object]] = {}

    @property
    def requests(self) -> list[Request]:
        return [*(sequence.request for sequence in self.running), *self._reading, *self.waiting]

    @property
    def waits_for_disk(self) -> bool:
        """Whether nothing can run until a file has been read or written."""
        return bool(self._disk and (self._reading or self._disk.writes)) and not self.runnable()

    def load(self) -> Load:
        ledger, waiting = self._ledger, len(self.waiting) + len(self._reading)
        return Load(len(self.running), waiting, ledger.active_bytes, ledger.cached_bytes, ledger.budget_bytes)

    def runnable(self) -> list[Sequence]:
        started = [sequence for sequence in self.running if sequence.started]
        if len(started) < len(self.running) and self._ledger.awaits_writes(
            self.running, self._reading_bytes()
        ):
            return started
        return self.running

    def admit(self) -> None:
        """Start waiting requests, oldest first. One that cannot start holds up none that can."""
        for request, read in list(self._reading.items()):
            if read.done:
                del self._reading[request]
                self._start(request, self._match(request), read.cache(self._model.new_cache()))
        self.waiting = [request for request in self.waiting if not request.over]
        for request in list(self.waiting):
            if len(self.running) + len(self._reading) >= self._max_batch:
                return
            if self._ledger.fits(request, self.running, self._reading_bytes()):
                self._try_to_start(request)
            elif self._waits_only_for_younger(request):
                return  # Or they could keep it waiting for ever.

    def report_progress(self) -> None:
        """After a step, for the sequences that were still reading their prompts."""
        for sequence in list(self._prefilling):
            progress = sequence.request.job.progress
            progress.read_tokens = min(sequence.cache.length, progress.prompt_tokens)
            if sequence.cache.length >= len(sequence.request.job.input.ids):
                progress.stage = "writing"
                self._prefilling.remove(sequence)

    def retire(self) -> list[tuple[Request, Entry]]:
        """Take out the sequences that are over. What they computed stays for the next turn or a retry."""
        over = [sequence for sequence in self.running if sequence.request.over]
        kept = []
        for sequence in over:
            self._stop(sequence)
            if not sequence.request.failed and sequence.cache.length:
                self._prefixes.add(entry := _entry(sequence))
                kept.append((sequence.request, entry))
        if over:
            self.balance()
        for _, entry in kept:
            if entry in self._prefixes.entries:
                entry.cache.evaluate_checkpoints()
                if self._disk:
                    self._disk.save(entry, leaving=False)
        return kept

    def audit(self) -> None:
        """After a step: balance the ledger if any sequence may have outgrown what it was charged."""
        grown = [s for s in self.running if s.started and self._audited.get(s) != _size_class(s)]
        if not grown:
            return
        for sequence in grown:
            if (
                len(sequence.reply.written) <= 1
            ):  # What would undo a prompt's pass is large, and of no more use.
                sequence.cache.forget_pass()
            sequence.held_bytes = sequence.cache.nbytes
        self.balance()
        for sequence in self.running:
            if sequence in grown:
                sequence.cache.evaluate_checkpoints()
                # State that no logit depends on would otherwise pile up as an unevaluated graph.
                mx.async_eval(sequence.cache.arrays())
        self._audited = {sequence: _size_class(sequence) for sequence in self.running if sequence.started}

    def balance(self) -> None:
        """As a last resort, the youngest sequence goes back to the queue, and later reads its tokens anew."""
        while not self._ledger.balance(self.running, self._reading_bytes()) and len(self.running) > 1:
            youngest = max(self.running, key=lambda sequence: sequence.request.arrival)
            self._stop(youngest)
            youngest.request.job.progress.stage = "waiting"
            youngest.request.marks = dict(youngest.request.job.input.marks)
            insort(self.waiting, youngest.request, key=lambda request: request.arrival)
        self._audited = {s: size for s, size in self._audited.items() if s in self.running}

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if sequence in self._prefilling:
            self._prefilling.remove(sequence)
        sequence.cache.forget_pass()

    def _try_to_start(self, request: Request) -> None:
        match = self._match(request)
        if self._shares_unread_prefix(request, match) or self._is_behind_shorter_prompts(request, match):
            return
        self.waiting.remove(request)
        if read := self._disk.read(request.keys(), match.reach) if self._disk else None:
            self._reading[request] = read
            request.job.progress.stage = "loading"
            self.balance()
        else:
            self._start(request, match)

    def _start(self, request: Request, match: Match, restored: Cache | None = None) -> None:
        with request.contained():  # Before the matching entry is taken.
            _note_start(request, max(match.reach, restored.length if restored else 0), self._entries())
        if restored and restored.length > match.reach:
            cache, held_bytes = restored, 0
        else:
            cache = self._prefixes.take(match) or self._model.new_cache()
            held_bytes = match.entry.nbytes if match.entry else 0
        if match.shared >= cache.length + _WORTH_WAITING:
            request.marks.setdefault(match.shared, Mark.FORK)
        if not request.reply.tally.passes:
            request.reply.tally.cached_tokens = min(cache.length, len(request.job.input.ids))
        with request.contained():
            self.running.append(sequence := Sequence(request, cache, self._model, held_bytes))
            self._prefilling.append(sequence)
        self.balance()

    def _match(self, request: Request) -> Match:
        return best_match(self._entries(), request.keys())

    def _entries(self) -> list[Entry]:
        being_written = [write.entry for write in self._disk.writes] if self._disk else []
        return [*being_written, *map(_entry, self.running), *self._prefixes.entries]

    def _shares_unread_prefix(self, request: Request, match: Match) -> bool:
        """If so, the running sequence that will read it is told to keep a checkpoint there."""
        keys = request.keys()[:-1]
        for other in self.running:
            shared = shared_length(other.request.job.input.keys, keys)
            if other.cache.length < shared and shared >= match.reach + _WORTH_WAITING:
                other.request.marks.setdefault(shared, Mark.FORK)
                return True
        return any(
            shared_length(other.keys(), keys) >= read.reach > match.reach
            for other, read in self._reading.items()
        )

    def _is_behind_shorter_prompts(self, request: Request, match: Match) -> bool:
        """It would get no part of a pass yet, and only hold memory and a place in the batch."""
        unread, chunk = request.length - match.reach, self._chunking.chunk(self.running)
        older = (s.backlog for s in self.running if s.request.arrival < request.arrival)
        return unread > chunk and sum(backlog for backlog in older if backlog <= unread) > chunk

    def _waits_only_for_younger(self, request: Request) -> bool:
        older = [sequence for sequence in self.running if sequence.request.arrival < request.arrival]
        return self._ledger.fits(request, older, 0)

    def _reading_bytes(self) -> int:
        return sum(map(self._ledger.need, self._reading))


def _note_start(request: Request, reused: int, entries: list[Entry]) -> None:
    job, progress = request.job, request.job.progress
    progress.stage, progress.read_tokens = "reading", min(reused, progress.prompt_tokens)
    if progress.admitted is None and not request.background:
        progress.cached_tokens = progress.read_tokens
        progress.miss = explain_miss(entries, job.input.keys, job.outline, reused)
        progress.admitted = time.monotonic()


def _size_class(sequence: Sequence) -> tuple[int, object]:
    return sequence.cache.length // _AUDIT_TOKENS, [point.position for point in sequence.cache.checkpoints]


def _entry(sequence: Sequence) -> Entry:
    cache, request = sequence.cache, sequence.request
    history = min(cache.length, max(request.job.input.marks, default=0))
    nbytes = cache.nbytes if sequence.started else sequence.held_bytes
    return Entry(request.keys(cache.length), cache, history, nbytes, request.job.outline)
