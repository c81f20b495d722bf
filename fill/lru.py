"""A bounded map that several threads share."""

import hashlib
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from pydantic_core import to_json

V = TypeVar("V")


def digest(*values: object) -> bytes:
    """A key of fixed size for JSON values and dataclasses of them, however large."""
    return hashlib.sha256(to_json(values)).digest()


class Lru(Generic[V]):
    def __init__(
        self, capacity: int, weigh: Callable[[V], int] = lambda _: 1, most_items: int = sys.maxsize
    ) -> None:
        self._room = capacity
        self._most_items = most_items
        self._weigh = weigh
        self._items: OrderedDict[Hashable, V] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def put(self, key: Hashable, value: V) -> V:
        with self._lock:
            if key in self._items:
                self._room += self._weigh(self._items.pop(key))
            self._items[key] = value
            self._room -= self._weigh(value)
            while self._room < 0 or len(self._items) > self._most_items:
                self._room += self._weigh(self._items.popitem(last=False)[1])
        return value

    def fetch(self, key: Hashable, make: Callable[[], V]) -> V:
        """`make` runs outside the lock, so a slow one holds up nobody else."""
        found = self.get(key)
        return self.put(key, make()) if found is None else found
