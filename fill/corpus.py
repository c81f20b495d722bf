"""Text indexed for the question "where has this ending appeared before?", in fixed time and memory."""

import threading

import numpy as np

_WORD = 6  # Bytes hashed at a time.
_INDEXED = (1, 2, 4)  # The lengths of ending, in words, that have a table.
_REACH = _WORD * _INDEXED[-1]
_LONGEST = 64  # Matches are not measured past this many bytes.
_MOST_SLOTS = 1 << 21
_MIX = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1
BREAK = b"\0"  # Stands between passages.


class Corpus:
    """As in an LZ compressor, a table keeps the latest place of each hash, and the text confirms a hit.

    When the text is full it starts over, so nothing is ever deleted.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.text = bytearray(_LONGEST + capacity_bytes + 1)
        self.end = _LONGEST
        self._shift = 64 - max(min(capacity_bytes // 2, _MOST_SLOTS - 1), 256).bit_length()
        # Written through at once, so that no request waits for its pages.
        self._tables = np.full((len(_INDEXED), 1 << (64 - self._shift)), 0, np.int32)
        self._passages: set[int] = set()
        self._lock = threading.Lock()

    def is_new(self, passage: str) -> bool:
        """True once for each passage, and again after the text has started over."""
        new = hash(passage) not in self._passages
        self._passages.add(hash(passage))
        return new

    def add(self, text: bytes) -> None:
        text = text[_LONGEST + 1 - len(self.text) :]
        with self._lock:
            if self.end + len(text) >= len(self.text):
                self.end = _LONGEST
                self._passages.clear()
            start, self.end = self.end, self.end + len(text)
            self.text[start : self.end + 1] = text + BREAK
            # words[_REACH + i] is the word that ends just before byte start + i.
            eights = np.ndarray(len(text) + _REACH, "<u8", self.text, start - _REACH - 8, (1,))
            words = eights >> np.uint64(8 * (8 - _WORD))
            places = np.arange(start, self.end, dtype=np.int32)
            hashes = np.zeros(len(text), np.uint64)
            for count in range(1, _INDEXED[-1] + 1):
                offset = _REACH - (count - 1) * _WORD
                hashes = (hashes + words[offset : offset + len(text)]) * np.uint64(_MIX)
                if count in _INDEXED:
                    self._tables[_INDEXED.index(count), hashes >> np.uint64(self._shift)] = places

    def find(self, written: bytearray) -> tuple[int, int]:
        """(place, length) of the longest known match for the end of `written`; length 0 if there is none."""
        best, code = (0, 0), 0
        for count in range(1, min(_INDEXED[-1], len(written) // _WORD) + 1):
            end = len(written) - (count - 1) * _WORD
            code = (code + int.from_bytes(written[end - _WORD : end], "little")) * _MIX & _MASK
            if count in _INDEXED:
                place = self._tables.item(_INDEXED.index(count), code >> self._shift)
                if not place:  # A longer ending cannot be known if this one is not.
                    break
                if place != best[0] and (length := self.match(written, place)) >= max(_WORD, best[1]):
                    best = (place, length)
        return best

    def match(self, written: bytearray, place: int) -> int:
        """How many bytes before `place` are the same as the end of `written`."""
        size = min(_LONGEST, len(written))
        differ = int.from_bytes(written[-size:]) ^ int.from_bytes(self.text[place - size : place])
        return ((differ & -differ).bit_length() - 1) // 8 if differ else size
