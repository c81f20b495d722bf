"""Finished sequences' caches, kept so that a later prompt prefills only what is new."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from mlx_fill.server.engine.cache.cache import Cache
from mlx_fill.server.values.generation import Mark
from mlx_fill.server.values.outline import Outline

_OPENER_TOKENS = 32  # History that shares no more of a reply than this has only its opening markup.
_TRIMMED_TOKENS = 4


@dataclass(eq=False)
class Entry:
    keys: np.ndarray
    cache: Cache
    history: int  # The tokens before the last reply. A prompt that has them all supersedes this entry.
    nbytes: int  # Without checkpoints. Measuring walks every layer, so it is done once.
    outline: Outline = field(default_factory=Outline)
    made: float = field(default_factory=time.monotonic)


@dataclass(frozen=True, slots=True)
class Match:
    entry: Entry | None = None
    reach: int = 0  # Tokens that need no prefill.
    shared: int = 0  # Tokens in common with any entry, whether or not a cache can resume there.


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    at = int((first[:size] != second[:size]).argmax()) if size else 0
    return at if size and first[at] != second[at] else size


def best_match(entries: Iterable[Entry], keys: np.ndarray) -> Match:
    best = Match()
    for entry in entries:
        shared = shared_length(entry.keys, keys[:-1])  # The last token must be fed, for its logits.
        reach = entry.cache.reach(shared)
        if reach > best.reach or (reach == best.reach > 0 and shared >= entry.history):
            best = Match(entry, reach, max(shared, best.shared))
        else:
            best = Match(best.entry, best.reach, max(shared, best.shared))
    return best


class PrefixCache:
    def __init__(self) -> None:
        self._entries: dict[Entry, None] = {}

    @property
    def entries(self) -> list[Entry]:
        """Oldest first."""
        return list(self._entries)

    def take(self, match: Match) -> Cache | None:
        """A cache of the caller's own, at the match's reach."""
        entry = match.entry
        if entry is None:
            return None
        # An entry that shares only its start is no fresher for it: the caller's will have that start too.
        if entry in self._entries and match.reach >= entry.history:
            self.remove(entry)
        cache = entry.cache.fork(match.reach)
        if match.reach <= entry.history < match.shared - _OPENER_TOKENS:
            # Much of the reply has come back, and a checkpoint within it would have been better.
            is_trimmed = len(entry.keys) - match.shared <= _TRIMMED_TOKENS
            cache.parted_at = Mark.RECENT if is_trimmed else Mark.SECTION
        return cache

    def add(self, entry: Entry) -> None:
        mx.async_eval(entry.cache.arrays())
        self._entries = dict.fromkeys([*(old for old in self._entries if not _covers(entry, old)), entry])

    def remove(self, entry: Entry) -> None:
        del self._entries[entry]


def _covers(new: Entry, old: Entry) -> bool:
    size = len(old.keys)
    return size <= len(new.keys) and new.cache.reach(size) == size == shared_length(new.keys, old.keys)
