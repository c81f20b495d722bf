"""What a dialect gives the server for one request: the conversation, and a writer of the reply."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.service.backend import Backend
from mlx_fill.server.values.conversation import Conversation
from mlx_fill.server.values.generation import Started, Update


@dataclass(frozen=True, slots=True)
class RequestContext:
    """What a dialect may need besides a request's body."""

    backend: Backend
    headers: Mapping[str, str]


class ReplyWriter(Protocol):
    """Turns updates into stream events. A whole reply is what the same calls leave behind."""

    id: str
    named: bool  # Whether each event has an `event:` line with its type.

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
    writer: ReplyWriter
    stream: bool
    ends_with_done: bool = True  # A stream's last line is `data: [DONE]`.
    on_start: Callable[[Started], None] = lambda _: None  # Called before the writer opens.
    # For compaction: makes a second conversation once the first has its reply. It is called off the event
    # loop, and the writer gets both replies.
    sequel: Callable[[], Conversation] | None = None
