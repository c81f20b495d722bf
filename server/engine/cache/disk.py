"""Prompt caches in a folder, so that they outlive eviction and the process. Files move on other threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from mlx_fill.server.engine.cache import serialise
from mlx_fill.server.engine.cache.cache import Cache, Checkpoint
from mlx_fill.server.engine.cache.folder import Contents, Folder
from mlx_fill.server.engine.cache.prefixes import Entry

_WORTH_MOVING = 64  # Tokens beyond what the other side already holds.
_READ_SPEED_UP = 32  # Roughly how many tokens are read from disk in the time that one is prefilled.
_GROWTH = 0.25  # A conversation is written again once this share of it is new: an entry can take gigabytes.
_SLOWEST_BYTES_PER_SECOND = 5 * 10**6


@dataclass(frozen=True, slots=True)
class Write:
    """Keeps its entry and these checkpoints in memory until it is done."""

    entry: Entry
    checkpoints: tuple[Checkpoint, ...]
    contents: Contents
    future: Future[None]


@dataclass(frozen=True, slots=True)
class Read:
    reach: int
    future: Future[serialise.Prefix | None]

    @property
    def done(self) -> bool:
        return self.future.done()

    def cache(self, empty: Cache) -> Cache | None:
        prefix = self.future.result()
        return serialise.unpack(prefix, empty) if prefix else None


class DiskCache:
    def __init__(self, folder: Folder, trimming: Sequence[bool], announce: Callable[[float], None]) -> None:
        """`trimming` says which layers trim. `announce` is told how long a wait for the disk may take."""
        self._folder = folder
        self._trimming = trimming
        self._announce = announce
        self._writes: list[Write] = []
        self._writer = ThreadPoolExecutor(1, "cache-writer")
        self._reader = ThreadPoolExecutor(1, "cache-reader")

    @property
    def writes(self) -> list[Write]:
        """Those that are not done, oldest first."""
        self._writes = [write for write in self._writes if not write.future.done()]
        return self._writes

    def read(self, keys: np.ndarray, to_beat: int) -> Read | None:
        """Start reading a prefix, if that is sooner than going on from the `to_beat` tokens in memory."""
        file, reach = self._folder.best(keys[:-1])
        if file is None or reach - to_beat < max(_WORTH_MOVING, reach // _READ_SPEED_UP):
            return None
        return Read(reach, self._reader.submit(self._folder.read, file, reach, self._trimming))

    def save(self, entry: Entry, leaving: bool) -> None:
        """Start writing an entry, if enough of it is new. Less is enough for one that is `leaving` memory."""
        size, cache = len(entry.keys), entry.cache
        queued = [write.contents.reach(entry.keys) for write in self.writes]
        new = size - max([self._folder.best(entry.keys)[1], *queued])
        if new < max(_WORTH_MOVING, 0 if leaving else _GROWTH * size):
            return
        stops = (cache.length, *(point.position for point in cache.checkpoints)) if cache.stateful else None
        contents = Contents(entry.keys, stops, entry.history)
        for write in self.writes:
            if contents.supersedes(write.contents):
                write.future.cancel()
        future = self._writer.submit(self._folder.write, contents, serialise.pack(cache))
        self._writes.append(Write(entry, tuple(cache.checkpoints), contents, future))

    def wait_for_write(self) -> None:
        for write in self.writes[:1]:
            self._announce(_bytes(write.entry, write.checkpoints) / _SLOWEST_BYTES_PER_SECOND)
            write.future.result()

    def close(self, entries: Sequence[Entry]) -> None:
        """Write the newest of these entries that the folder can hold. They come oldest first."""
        sizes = np.cumsum([_bytes(entry, entry.cache.checkpoints) for entry in reversed(entries)])
        for entry in entries[len(entries) - int(np.sum(sizes <= self._folder.capacity_bytes)) :]:
            self.save(entry, leaving=True)
        while self.writes:
            self.wait_for_write()
        self._writer.shutdown()
        self._reader.shutdown(cancel_futures=True)


def _bytes(entry: Entry, checkpoints: Sequence[Checkpoint]) -> int:
    return entry.nbytes + sum(point.nbytes for point in checkpoints)
