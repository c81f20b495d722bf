"""What the dialects need from the model behind them."""

from collections.abc import Callable, Sequence
from typing import Protocol

from mlx_fill.server.values.conversation import Conversation
from mlx_fill.server.values.generation import Load, Started, Update


class Backend(Protocol):
    """`render`, `encode` and `start` take time in proportion to their input: call them off the event loop."""

    @property
    def name(self) -> str: ...

    @property
    def context_tokens(self) -> int: ...

    def healthy(self) -> bool: ...

    def load(self) -> Load: ...

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str:
        """Raises `RequestError` for an id outside the vocabulary."""

    def render(self, conversation: Conversation) -> tuple[str, list[int]]:
        """The prompt exactly as the model would see it. Raises `RequestError`."""

    def start(self, conversation: Conversation, deliver: Callable[[Update], None]) -> Started:
        """Begin generating.

        `deliver` is called on the engine's thread and must not block.
        Raises `RequestError` or `QueueFullError`, before anything is delivered.
        """
