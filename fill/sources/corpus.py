"""Tokens indexed for the question "where has this ending appeared before?", in fixed time and memory."""

import threading
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

ORDERS = (1, 2, 3, 4, 6, 12, 32)  # The lengths of ending, in tokens, that are indexed.
LONGEST = 64  # Matches are not measured past this many tokens.
BREAK = -1  # Stands between passages.

_MOST_SLOTS = 1 << 20
_NOTHING_YET = (-2,) * (LONGEST - 1) + (BREAK,)  # It matches the start of any passage, and no more.
_COLLISIONS = 4  # Places of other endings that a search passes over before it gives up.
_CHUNK = 8192  # Tokens indexed while others wait for the lock.
_STEPS = tuple(pairwise((0, *ORDERS)))
_MIX = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1


class Ending:
    """The last tokens of a text, and a hash of them for each of the `ORDERS`."""

    __slots__ = ("hashes", "packed", "tokens")

    def __init__(self, tokens: Sequence[int] = _NOTHING_YET) -> None:
        self.tokens = array("i", tokens[-LONGEST:])
        self.packed = self.tokens.tobytes()
        self.hashes: list[int] = []
        code = 0
        for near, far in _STEPS:
            for token in self.tokens[LONGEST - far : LONGEST - near][::-1]:
                code = (code + token) * _MIX & _MASK
            self.hashes.append(code)

    def then(self, tokens: Sequence[int]) -> "Ending":
        return Ending(self.tokens + array("i", list(tokens)))


class Corpus:
    """Hash chains, as in an LZ compressor. A place is that of the token which followed an ending.

    A table has the latest place of each hash, each place links to the one before it, and the tokens
    confirm a hit. Nothing is ever changed or removed, so reading needs no lock.
    """

    def __init__(self, capacity: int) -> None:
        size = LONGEST + capacity + 1
        self._shift = 64 - (min(max(capacity, 2), _MOST_SLOTS) - 1).bit_length()
        self._packed = bytearray(array("i", [BREAK])) * size
        self.tokens = memoryview(self._packed).cast("i")
        slots = 1 << (64 - self._shift)
        # One block is large enough that the allocator gives it back to the system when it is freed.
        tables = np.zeros((len(ORDERS), slots + size), np.int32)
        self._latest = [table[:slots].data for table in tables]
        self._links = [table[slots:].data for table in tables]
        self.end = LONGEST
        self._starts: list[int] = []  # Where each of the sources' stretches begins.
        self._sources: list[str] = []
        self._lock = threading.Lock()

    @property
    def room(self) -> int:
        return len(self.tokens) - 1 - self.end

    def add(self, tokens: Sequence[int], source: str) -> None:
        """What there is no room for is left out."""
        with self._lock:
            start = self.end
            self.end = end = start + min(len(tokens), self.room)
            self.tokens[start:end] = array("i", tokens[: end - start])
            if self._sources[-1:] != [source]:
                self._sources.append(source)
                self._starts.append(start)
        for at in range(start, end, _CHUNK):
            self._index(at, min(at + _CHUNK, end))

    def append(self, token: int, after: Ending) -> None:
        """A quick `add` of one more token from the last source, for a corpus that one thread owns."""
        place = self.end
        self.tokens[place] = token
        for code, latest, links in zip(after.hashes, self._latest, self._links, strict=True):
            slot = code >> self._shift
            links[place], latest[slot] = latest[slot], place
        self.end += 1

    def grown(self, capacity: int) -> "Corpus":
        larger = Corpus(capacity)
        for source, start, end in zip(
            self._sources, self._starts, [*self._starts[1:], self.end], strict=True
        ):
            larger.add(self.tokens[start:end], source)
        return larger

    def places(self, ending: Ending, level: int, most: int) -> list[int]:
        """Where the last `ORDERS[level]` tokens of the ending stood, the latest first."""
        place = self._latest[level][ending.hashes[level] >> self._shift]
        if not (place and most):
            return []
        links, confirms = self._links[level], self._packed.endswith
        wanted, found = ending.packed[-4 * ORDERS[level] :], []
        for _ in range(most + _COLLISIONS):
            if confirms(wanted, 0, 4 * place):
                found.append(place)
            if not (place := links[place]) or len(found) == most:
                break
        return found

    def match(self, ending: Ending, place: int) -> int:
        """How many tokens before `place` are those of the ending."""
        before = self._packed[4 * (place - LONGEST) : 4 * place]
        differ = int.from_bytes(ending.packed, "little") ^ int.from_bytes(before, "little")
        return LONGEST - (differ.bit_length() + 31) // 32

    def passage(self, start: int, length: int) -> list[int]:
        """Fewer tokens than `length` if the passage ends first."""
        tokens = self.tokens[start : start + length].tolist()
        return tokens[: tokens.index(BREAK)] if BREAK in tokens else tokens

    def source(self, place: int) -> str:
        return self._sources[bisect_right(self._starts, place) - 1]

    def _index(self, start: int, end: int) -> None:
        reach = ORDERS[-1]
        tokens = np.asarray(self.tokens[start - reach : end]).astype(np.uint64)
        hashes = np.zeros(end - start, np.uint64)
        for length in range(1, reach + 1):
            hashes = (hashes + tokens[reach - length : -length]) * np.uint64(_MIX)
            if length in ORDERS:
                self._link(ORDERS.index(length), start, hashes >> np.uint64(self._shift))

    def _link(self, level: int, start: int, slots: np.ndarray) -> None:
        """Sorted by slot, each place follows the one that it links to, but for a slot's first."""
        order = slots.argsort(kind="stable")
        slots, places = slots[order], order + start
        same = slots[1:] == slots[:-1]
        last = np.append(~same, True)
        latest, links = np.asarray(self._latest[level]), np.asarray(self._links[level])
        with self._lock:
            links[places] = latest[slots]
            links[places[1:][same]] = places[:-1][same]
            latest[slots[last]] = places[last]
