"""The files of the disk tier. Each entry is one zip of arrays, whose checksums catch damage."""

import errno
import json
import logging
import os
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlx_fill.configs.errors import UserError
from mlx_fill.server.engine.cache import serialise
from mlx_fill.server.engine.cache.prefixes import shared_length

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_PATTERN = "mlx-fill-*"
_ABANDONED_SECONDS = 600  # A file that is being written changes far more often.


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Names the weights in a file's name."""

    current: str
    of_format_1: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Contents:
    keys: np.ndarray
    stops: tuple[int, ...] | None  # Where the cache can resume; None for anywhere.
    history: int

    def reach(self, keys: np.ndarray) -> int:
        shared = shared_length(self.keys, keys)
        if self.stops is None:
            return shared
        return max((stop for stop in self.stops if stop <= shared), default=0)

    def supersedes(self, old: "Contents") -> bool:
        contained = shared_length(old.keys, self.keys) == len(old.keys)
        return contained or self.reach(old.keys) >= old.history > 0


class Folder:
    """Any failure is a miss and a log line. Only damage deletes a file. Other threads may read and write."""

    def __init__(self, path: Path, fingerprint: Fingerprint, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self._path = path
        self._prefix = f"mlx-fill-v{FORMAT_VERSION}-{fingerprint.current}-"
        self._contents: dict[Path, Contents] = {}
        try:
            self._make()
            tempfile.TemporaryFile(dir=path).close()
            for leftover in path.glob(_PATTERN + ".part"):
                with suppress(FileNotFoundError):  # Another model may be writing it at this moment.
                    is_own = leftover.name.startswith(self._prefix)
                    if is_own or time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                        leftover.unlink()
        except OSError as error:
            raise UserError(f"Cannot use {path} as the cache folder: {error.strerror}.") from error
        for prefix in {self._prefix, *(f"mlx-fill-v1-{key}-" for key in fingerprint.of_format_1)}:
            for file in path.glob(f"{prefix}*.npz"):
                with self._forgiving(file), np.load(file) as arrays:
                    stops, history = json.loads(arrays["index"].tobytes())
                    self._contents[file] = Contents(arrays["tokens"], stops and tuple(stops), history)
        self._evict()

    def best(self, keys: np.ndarray) -> tuple[Path | None, int]:
        """The file that saves the most of these tokens, and how many."""
        reaches = {file: contents.reach(keys) for file, contents in list(self._contents.items())}
        for file in sorted(reaches, key=reaches.__getitem__, reverse=True):
            if os.path.exists(file):
                return file, reaches[file]
            self._contents.pop(file, None)  # Someone has emptied the folder.
        return None, 0

    def read(self, file: Path, position: int, trimming: Sequence[bool]) -> serialise.Prefix | None:
        with self._forgiving(file), np.load(file) as arrays:
            with suppress(OSError):
                os.utime(file)
            return serialise.read_prefix(arrays, position, trimming)
        return None

    def write(self, contents: Contents, arrays: Mapping[str, np.ndarray]) -> None:
        size = sum(array.nbytes for array in arrays.values())
        if size > self.capacity_bytes:
            return None
        file = self._path / f"{self._prefix}{uuid.uuid4().hex}.npz"
        part = file.with_suffix(".part")
        index = np.frombuffer(json.dumps([contents.stops, contents.history]).encode(), np.uint8)
        outdated = [old for old, known in list(self._contents.items()) if contents.supersedes(known)]
        try:
            self._make()
            self._evict(size, first=outdated)
            with open(part, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as opened:
                np.savez(opened, allow_pickle=False, tokens=contents.keys, index=index, **arrays)
            part.rename(file)
        except OSError as error:
            logger.warning("Cannot write a cache entry: %s", error)
            return self._delete(part)
        self._contents[file] = contents
        for old in outdated:
            self._delete(old)
        return self._evict()

    def _make(self) -> None:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _evict(self, room_bytes: int = 0, first: Sequence[Path] = ()) -> None:
        """The cap covers every model's entries in the folder; the least recently used go first."""
        files = []
        for file in self._path.glob(_PATTERN + ".npz"):
            with suppress(OSError):  # Another server may share the folder.
                files.append((file not in first, file.stat().st_mtime_ns, file.stat().st_size, file))
        for _, _, size, file in sorted(files, reverse=True):
            room_bytes += size
            if room_bytes > self.capacity_bytes:
                self._delete(file)

    def _delete(self, file: Path) -> None:
        self._contents.pop(file, None)
        with suppress(OSError):
            file.unlink()

    @contextmanager
    def _forgiving(self, file: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A damaged offset makes the zip reader seek outside the file.
            passing = isinstance(error, MemoryError) or (
                isinstance(error, OSError) and error.errno != errno.EINVAL
            )
            if passing:
                logger.warning("Cannot read the cache entry %s: %s", file.name, error)
            else:
                logger.warning("Dropped the damaged cache entry %s: %s", file.name, error)
                self._delete(file)
