"""What the server says about the models that it serves."""

from dataclasses import dataclass
from typing import Literal

ModelState = Literal["unloaded", "loading", "loaded", "failed"]


@dataclass(frozen=True, slots=True)
class Listing:
    name: str
    kind: str  # "chat", "embedding" or "rerank".
    state: ModelState
    context_tokens: int | None  # None until it is known.
    aliases: tuple[str, ...] = ()
    pinned: bool = False


class UnknownModelError(Exception):
    """No model of the kind that a request needs has the name that it gives."""


class ModelLoadError(Exception):
    """The model cannot be loaded. The others are not affected."""
