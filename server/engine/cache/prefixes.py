"""Finished sequences' caches, kept so that a later prompt prefills only what is new."""

from collections.abc import Iterable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_fill.server.engine.cache.cache import Cache, checkpoint_bytes

_MOST_ENTRIES = 256  # Every lookup compares against all of them.


@dataclass(frozen=True, slots=True, eq=False)
class Entry:
    tokens: np.ndarray
    cache: Cache
    history: int  # The tokens before the last reply. A prompt that has them all supersedes this entry.


@dataclass(frozen=True, slots=True)
class Match:
    entry: Entry | None = None
    reach: int = 0  # Tokens that need no prefill.
    shared: int = 0  # Tokens in common with any entry, whether or not a cache can resume there.


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    at = int((first[:size] != second[:size]).argmax()) if size else 0
    return at if size and first[at] != second[at] else size


def best_match(entries: Iterable[Entry], tokens: np.ndarray) -> Match:
    best = Match()
    for entry in entries:
        shared = shared_length(entry.tokens, tokens[:-1])  # The last token must be fed, for its logits.
        reach = entry.cache.reach(shared)
        further = reach > best.reach or (reach == best.reach > 0 and shared >= entry.history)
        best = Match(*((entry, reach) if further else (best.entry, best.reach)), max(shared, best.shared))
    return best


class PrefixCache:
    def __init__(self) -> None:
        # Each entry's size without checkpoints, least recently used first. Measuring walks every layer.
        self._sizes: dict[Entry, int] = {}
        self.nbytes = 0

    @property
    def entries(self) -> list[Entry]:
        return list(self._sizes)

    def take(self, match: Match) -> Cache | None:
        """A cache of the caller's own, at the match's reach."""
        entry = match.entry
        if entry is None:
            return None
        if entry in self._sizes:
            size = self._sizes.pop(entry)
            if match.reach < entry.history:
                self._sizes[entry] = size
            self._recount()
        return entry.cache.fork(match.reach)

    def add(self, entry: Entry) -> None:
        entry.cache.forget_pass()
        mx.async_eval(entry.cache.arrays())
        kept = [(old, size) for old, size in self._sizes.items() if not _covers(entry, old)]
        self._sizes = dict([*kept, (entry, entry.cache.nbytes)][-_MOST_ENTRIES:])
        self._recount()

    def shrink(self, budget_bytes: int) -> None:
        while self._sizes and self.nbytes > budget_bytes:
            del self._sizes[next(iter(self._sizes))]
            self._recount()

    def _recount(self) -> None:
        self.nbytes = sum(self._sizes.values()) + checkpoint_bytes(entry.cache for entry in self._sizes)


def _covers(new: Entry, old: Entry) -> bool:
    size = len(old.tokens)
    return size <= len(new.tokens) and new.cache.reach(size) == size == shared_length(new.tokens, old.tokens)
