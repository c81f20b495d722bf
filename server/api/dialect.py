"""What a dialect gives the server for one request: the conversation, and a writer of the reply."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from mlx_fill.server.api.errors import ApiError
from mlx_fill.server.api.wire import Json
from mlx_fill.server.engine.job import Update
from mlx_fill.server.prompt.conversation import Conversation


class Writer(Protocol):
    """Turns updates into stream events. A whole reply is what the same calls leave behind."""

    id: str
    named: bool  # Events carry their type as an SSE name. Streams of unnamed events end with [DONE].

    def open(self) -> Iterable[Json]: ...

    def write(self, update: Update) -> Iterable[Json]: ...

    def idle(self) -> Iterable[Json]:
        """A real event that adds nothing: some clients' idle timers ignore SSE comments."""

    def close(self) -> Iterable[Json]: ...

    def fail(self, error: ApiError) -> Iterable[Json]: ...

    def whole(self) -> Json:
        """Only after `close`."""


@dataclass(frozen=True, slots=True)
class Exchange:
    conversation: Conversation
    writer: Writer
    stream: bool
