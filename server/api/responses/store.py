"""The histories that `previous_response_id` can continue, in memory and bounded."""

import threading
from collections import OrderedDict

from mlx_fill.server.api.limits import LIMITS


class Store:
    """Holds each history as JSON, whose size is exact. The least recently used goes first."""

    def __init__(
        self, most_entries: int = LIMITS.stored_responses, most_bytes: int = LIMITS.stored_bytes
    ) -> None:
        self._most_entries = most_entries
        self._most_bytes = most_bytes
        self._entries: OrderedDict[str, tuple[bytes, ...]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, response_id: str) -> tuple[bytes, ...] | None:
        with self._lock:
            if response_id in self._entries:
                self._entries.move_to_end(response_id)
            return self._entries.get(response_id)

    def put(self, response_id: str, *history: bytes) -> None:
        with self._lock:
            self._entries[response_id] = history
            self._bytes += sum(map(len, history))
            while len(self._entries) > self._most_entries or self._bytes > self._most_bytes:
                self._bytes -= sum(map(len, self._entries.popitem(last=False)[1]))
