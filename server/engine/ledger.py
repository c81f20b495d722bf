"""Keeps everything but the weights and one pass's activations within the memory budget.

Metal ends the process when memory runs out, so room is made before it is used.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

import mlx.core as mx

from mlx_fill.server.engine.cache.cache import Checkpoint
from mlx_fill.server.engine.cache.disk import DiskCache
from mlx_fill.server.engine.cache.prefixes import Entry, PrefixCache
from mlx_fill.server.engine.step.request import Request
from mlx_fill.server.engine.step.sequence import Sequence
from mlx_fill.server.engine.stock.states import Footprint

# Reserved ahead of each reply. Reserving its whole limit would leave room for no other.
HEADROOM_TOKENS = 512
# The budget over the part of it that keeps freed buffers, which saves a step many allocations.
_POOL_SHARE = 8
_MOST_POOL_BYTES = 4 * 10**9
_MOST_ENTRIES = 256  # Every lookup compares against all of them.
_STALE_SECONDS = 300  # An agent that is at work comes back sooner.


class Ledger:
    def __init__(
        self,
        budget_bytes: int,
        footprint: Footprint,
        prefixes: PrefixCache,
        disk: DiskCache | None,
        added_bytes: Callable[[], int],
    ) -> None:
        """`added_bytes` gives what the model has loaded since the budget was set."""
        self._added_bytes = added_bytes
        self.budget_bytes = budget_bytes
        self._footprint = footprint
        self._prefixes = prefixes
        self._disk = disk
        self._pool_bytes = min(budget_bytes // _POOL_SHARE, _MOST_POOL_BYTES)
        self.active_bytes = self.cached_bytes = 0  # As of the last `balance`.

    def need(self, request: Request) -> int:
        return self._footprint.bytes_for(request.length + min(request.reply.room, HEADROOM_TOKENS))

    def fits(self, request: Request, beside: Collection[Sequence], reading_bytes: int) -> bool:
        """Whether it can run with these, and each of them keep the checkpoint that its next turn needs."""
        if not (beside or reading_bytes):
            return True
        checkpoints = (len(beside) + 1) * self._footprint.checkpoint_bytes
        return (
            self._total(beside, (), ()) + reading_bytes + self.need(request) + checkpoints
            <= self.budget_bytes
        )

    def balance(self, running: Collection[Sequence], reading_bytes: int) -> bool:
        """Give things up, the least needed first. False if the sequences alone are over the budget."""

        def excess() -> int:
            return self._held(running) + reading_bytes - self.budget_bytes

        for entry in self._prefixes.entries[:-_MOST_ENTRIES]:
            self._evict(entry)
        for give_up, spare_bytes in self._sacrifices(running):
            if excess() + spare_bytes <= 0:
                break
            give_up()
        # What is evicted stays in memory until it is written. Sequences that have not started can wait.
        started = [sequence for sequence in running if sequence.started]
        while self._disk and self._disk.writes and self._with_writes(started) > self.budget_bytes:
            self._disk.wait_for_write()
        total = self._with_writes(running) + reading_bytes
        self.active_bytes = self._total(running, (), _checkpoints(running, ())) + reading_bytes
        self.cached_bytes = total - self.active_bytes
        mx.set_cache_limit(max(0, min(self._pool_bytes, self.budget_bytes - total)))
        return excess() <= 0

    def awaits_writes(self, running: Collection[Sequence], reading_bytes: int) -> bool:
        """Whether there is no room for all of these until the disk tier has written more."""
        writing = self._disk is not None and bool(self._disk.writes)
        return writing and self._with_writes(running) + reading_bytes > self.budget_bytes

    def _sacrifices(self, running: Collection[Sequence]) -> Iterator[tuple[Callable[[], None], int]]:
        """Each thing that can go, and the room for freed buffers that is worth more than it."""
        pool, stale = self._pool_bytes, time.monotonic() - _STALE_SECONDS
        for entry in [entry for entry in self._prefixes.entries if entry.made < stale]:
            yield partial(self._evict, entry), pool
        entries = self._prefixes.entries
        caches = [*(entry.cache for entry in entries), *(sequence.cache for sequence in running)]
        for cache in caches:
            for point in cache.spare_checkpoints():
                yield partial(cache.drop_checkpoint, point.position), pool
        for entry in entries:
            is_last = entry is entries[-1] and not running
            yield partial(self._evict, entry), 0 if is_last else pool
        for sequence in reversed(list(running)):
            for point in sequence.cache.checkpoints:
                yield partial(sequence.cache.drop_checkpoint, point.position), 0

    def _evict(self, entry: Entry) -> None:
        if self._disk:
            self._disk.save(entry, leaving=True)
        self._prefixes.remove(entry)

    def _held(self, running: Collection[Sequence]) -> int:
        entries = self._prefixes.entries
        return self._total(running, entries, _checkpoints(running, entries))

    def _with_writes(self, running: Collection[Sequence]) -> int:
        writes = self._disk.writes if self._disk else []
        entries = {*self._prefixes.entries, *(write.entry for write in writes)}
        points = _checkpoints(running, entries)
        return self._total(running, entries, points.union(*(write.checkpoints for write in writes)))

    def _total(
        self, running: Collection[Sequence], entries: Collection[Entry], checkpoints: Collection[Checkpoint]
    ) -> int:
        sequences = sum(max(self.need(sequence.request), sequence.held_bytes) for sequence in running)
        kept = sum(entry.nbytes for entry in entries) + sum(point.nbytes for point in checkpoints)
        return sequences + kept + self._added_bytes()


def _checkpoints(running: Iterable[Sequence], entries: Iterable[Entry]) -> set[Checkpoint]:
    """Each counts once, however many forks share it."""
    caches = [*(sequence.cache for sequence in running), *(entry.cache for entry in entries)]
    return {point for cache in caches for point in cache.checkpoints}
