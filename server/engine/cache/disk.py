"""Prompt caches in a folder, so that they outlive the process."""

import json
import logging
import os
import tempfile
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlx_fill.configs.errors import UserError
from mlx_fill.server.engine.cache import serialise as packed_cache
from mlx_fill.server.engine.cache.cache import Cache
from mlx_fill.server.engine.cache.prefixes import Entry, shared_length
from mlx_fill.server.engine.model.model import Model

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_WORTH_READING = 64  # Tokens beyond what memory already holds.
_GROWTH = 0.25  # A conversation is written again once this share of it is new: an entry can take gigabytes.
_PATTERN = "mlx-fill-*"


@dataclass(frozen=True, slots=True)
class _Stored:
    tokens: np.ndarray
    stops: tuple[int, ...] | None  # Where the cache can resume; None for anywhere.
    history: int

    def reach(self, tokens: np.ndarray) -> int:
        shared = shared_length(self.tokens, tokens)
        return (
            shared if self.stops is None else max((stop for stop in self.stops if stop <= shared), default=0)
        )


class DiskCache:
    """Each entry is one zip of arrays, whose checksums catch damage. Any failure is a miss and a log line."""

    def __init__(self, folder: Path, model_key: str, capacity_bytes: int, model: Model) -> None:
        self._folder = folder
        self._prefix = f"mlx-fill-v{FORMAT_VERSION}-{model_key}-"
        self._capacity_bytes = capacity_bytes
        self._model = model
        self._stored: dict[Path, _Stored] = {}
        self._offered: list[Entry] = []
        self._writer = ThreadPoolExecutor(1, "cache-writer")
        self._writing: Future[None] | None = None
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            for leftover in folder.glob(_PATTERN + ".part"):
                leftover.unlink()
        except OSError as error:
            raise UserError(f"Cannot use {folder} as the cache folder: {error.strerror}.") from error
        for path in folder.glob(f"{self._prefix}*.npz"):
            try:
                with np.load(path) as file:
                    stops, history = json.loads(file["index"].tobytes())
                    self._stored[path] = _Stored(file["tokens"], stops and tuple(stops), history)
            except Exception as error:
                self._discard(path, error)
        self._evict(0)

    def restore(self, tokens: np.ndarray, to_beat: int) -> Cache | None:
        reaches = {path: stored.reach(tokens[:-1]) for path, stored in list(self._stored.items())}
        path = max(reaches, key=reaches.__getitem__, default=None)
        if path is None or reaches[path] < to_beat + _WORTH_READING:
            return None
        try:
            with np.load(path) as file:
                cache = packed_cache.unpack(file, self._model.new_cache())
            os.utime(path)
            return cache.fork(reaches[path])
        except Exception as error:
            self._discard(path, error)
            return None

    def write_next(self, entries: list[Entry], growth: float = _GROWTH) -> bool:
        """Start writing the latest entry that is worth it. False once there is nothing left to do."""
        if self._writing and not self._writing.done():
            return True
        self._offered = [entry for entry in self._offered if entry in entries]
        for entry in reversed(entries):
            size, cache = len(entry.tokens), entry.cache
            covered = max((stored.reach(entry.tokens) for stored in list(self._stored.values())), default=0)
            if size - covered >= max(_WORTH_READING, growth * size) and entry not in self._offered:
                self._offered.append(entry)
                stops = (
                    (cache.length, *(point.position for point in cache.checkpoints))
                    if cache.stateful
                    else None
                )
                stored = _Stored(entry.tokens, stops, entry.history)
                self._writing = self._writer.submit(self._write, stored, packed_cache.pack(cache))
                return True
        return False

    def close(self, entries: list[Entry]) -> None:
        while self.write_next(entries, growth=0):
            if self._writing:
                self._writing.result()
        self._writer.shutdown()

    def _write(self, stored: _Stored, arrays: dict[str, np.ndarray]) -> None:
        size = sum(array.nbytes for array in arrays.values())
        if size > self._capacity_bytes:
            return
        path = self._folder / f"{self._prefix}{uuid.uuid4().hex}.npz"
        part = path.with_suffix(".part")
        index = np.frombuffer(json.dumps([stored.stops, stored.history]).encode(), np.uint8)
        try:
            self._evict(size)
            with open(part, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                np.savez(file, allow_pickle=False, tokens=stored.tokens, index=index, **arrays)
            part.rename(path)
        except OSError as error:
            self._discard(part, error)
            return
        for old_path, old in list(self._stored.items()):
            contained = shared_length(old.tokens, stored.tokens) == len(old.tokens)
            if contained or stored.reach(old.tokens) >= old.history > 0:
                self._discard(old_path)
        self._stored[path] = stored
        self._evict(0)

    def _evict(self, room_bytes: int) -> None:
        """The cap covers every model's entries in the folder; the least recently used go first."""
        files = []
        for path in self._folder.glob(_PATTERN + ".npz"):
            with suppress(OSError):  # Another server may share the folder.
                files.append((path.stat().st_mtime, path.stat().st_size, path))
        for _, size, path in sorted(files, reverse=True):
            room_bytes += size
            if room_bytes > self._capacity_bytes:
                self._discard(path)

    def _discard(self, path: Path, cause: Exception | None = None) -> None:
        if cause:
            logger.warning("Dropped the cache entry %s: %s", path.name, cause)
        self._stored.pop(path, None)
        with suppress(OSError):
            path.unlink()
