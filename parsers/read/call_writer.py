"""Where a reader writes one call."""

import json
from collections.abc import Callable

from mlx_fill.parsers.events import ArgumentsDelta, CallEnd, CallStart, Event, ValueDelta
from mlx_fill.parsers.tools import Tool

quoted = json.JSONEncoder(ensure_ascii=False).encode


class JsonWriter:
    """Collects JSON text, and is told where each top-level argument begins and ends."""

    def __init__(self, decode: Callable[[str], str] = str) -> None:
        self.decode = decode
        self.pieces: list[str] = []
        self.key: str | None = None
        self.ended: dict[str, None] = {}
        self._keys: tuple[str, ...] = ()

    @property
    def keys(self) -> tuple[str, ...]:
        if len(self._keys) != len(self.ended):
            self._keys = tuple(self.ended)
        return self._keys

    def write(self, text: str) -> None:
        self.pieces.append(text)

    def write_characters(self, text: str) -> None:
        """Write part of a string, between its quotes."""
        self.write(quoted(self.decode(text))[1:-1])

    def begin_value(self) -> None:
        """What is written from here is the value of `key`."""

    def end_value(self) -> None:
        if self.key is not None:
            self.ended[self.key] = None
        self.key = None


class CallWriter(JsonWriter):
    """Makes events of a call. They wait for a declared tool's name, which may follow the arguments."""

    def __init__(self, events: list[Event], index: int, decode: Callable[[str], str], by_key: bool) -> None:
        super().__init__(decode)
        self.name: str | None = None
        self.tool: Tool | None = None
        self.started = False
        self._events = events
        self._index = index
        self._by_key = by_key
        self._in_value = False
        self._waiting: list[Event] = []

    def write(self, text: str) -> None:
        if not text:
            return
        if self._by_key and self._in_value and self.key is not None:
            self._emit(ValueDelta(self._index, text, self.key))
        else:
            self._emit(ArgumentsDelta(self._index, text))

    def begin_value(self) -> None:
        self._in_value = True

    def end_value(self) -> None:
        self._in_value = False
        super().end_value()

    def close(self, complete: bool) -> None:
        if complete or self.started:
            self._emit(CallEnd(self._index, complete))

    def _emit(self, event: Event) -> None:
        if self.tool and not self.started:
            self.started = True
            self._events += [CallStart(self._index, self.tool.name), *self._waiting]
        (self._events if self.started else self._waiting).append(event)
