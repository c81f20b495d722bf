"""A bounded map that several threads share."""

import hashlib
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache
from pydantic_core import to_json

V = TypeVar("V")


def digest(*values: object) -> bytes:
    """A key of fixed size for JSON values and dataclasses of them, however large."""
    return hashlib.sha256(to_json(values)).digest()


class Lru(Generic[V]):
    """cachetools' LRU cache behind a lock. `capacity` bounds the total weight of its values."""

    def __init__(
        self, capacity: int, weigh: Callable[[V], int] | None = None, most_items: int = sys.maxsize
    ) -> None:
        self._items: LRUCache[Hashable, V] = LRUCache(capacity, weigh)
        self._most_items = most_items
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            return self._items.get(key)

    def put(self, key: Hashable, value: V) -> V:
        """A value that outweighs the whole cache is not kept."""
        with self._lock:
            self._items.pop(key, None)
            if self._items.getsizeof(value) <= self._items.maxsize:
                self._items[key] = value
            if len(self._items) > self._most_items:
                self._items.popitem()
        return value

    def fetch(self, key: Hashable, make: Callable[[], V]) -> V:
        """`make` runs outside the lock, so a slow one holds up nobody else."""
        found = self.get(key)
        return self.put(key, make()) if found is None else found
