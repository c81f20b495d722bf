"""The plain Python values that cross into and out of the engine's thread."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from mlx_fill.parsers.events import Event

Origin = Literal["asserted", "guessed", "decoded"]
Stage = Literal["waiting", "loading", "reading", "writing"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """A field that is None takes its value from the model's generation config."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 switches it off.
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    top_logprobs: int | None = None  # None reports no log probabilities; 0 only the chosen token's.


@dataclass(frozen=True, slots=True)
class Limits:
    max_tokens: int | None = None  # With 0 the prompt is read and cached, and nothing is written.
    stop: tuple[str, ...] = ()
    keep_stop: bool = False


class Mark(Enum):
    """Why a later prompt may part from this sequence at some position."""

    OPENING = "opening"  # The system prompt and tools end: other conversations start from here.
    QUESTION = "question"  # The last user message ends: templates later drop the reasoning after it.
    TURN = "turn"  # The last tool result ends.
    FORK = "fork"  # Another prompt has already parted here.
    SECTION = "section"  # Reasoning ends or a call begins: history may spell what follows differently.
    RECENT = "recent"  # Near the reply's end, which history may trim.


@dataclass(frozen=True, slots=True)
class Logprob:
    piece: bytes
    logprob: float


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    piece: bytes
    origin: Origin
    logprob: float | None = None
    top: tuple[Logprob, ...] = ()


@dataclass(slots=True)
class Tally:
    """What one choice cost."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    asserted: int = 0
    overruled: int = 0  # Tokens that a constraint refused or mended.
    guessed: dict[str, int] = field(default_factory=dict)  # By source, such as "prediction".
    accepted: dict[str, int] = field(default_factory=dict)
    passes: dict[int, int] = field(default_factory=dict)  # Forward passes by width, prefill included.


@dataclass(frozen=True, slots=True)
class Finish:
    reason: Literal["stop", "length", "tool_calls"]
    tally: Tally
    stop: str | None = None  # The stop string that matched.


@dataclass(frozen=True, slots=True)
class Update:
    """One choice's progress in one step. Its last update has either `finish` or `error`."""

    choice: int
    events: tuple[Event, ...] = ()
    tokens: tuple[Token, ...] = ()
    finish: Finish | None = None
    error: str | None = None
    grammar_failed: bool = False  # The error is the fault of the request's own grammar.


@dataclass(frozen=True, slots=True)
class CacheMiss:
    """Why a prompt was not found in the prefix cache, or not all of what it shares with it."""

    cause: Literal["new", "evicted", "diverged", "no_checkpoint"]
    token: int  # How many it shares with the nearest cached conversation.
    place: str = ""  # What differs there, such as "message 3 (user)".


@dataclass(slots=True)
class Progress:
    """How far one choice has come. The engine writes it, never in a decode step, and any thread reads it."""

    prompt_tokens: int = 0
    stage: Stage = "waiting"
    queued: float = field(default_factory=time.monotonic)
    admitted: float | None = None  # Set after the fields below.
    cached_tokens: int = 0
    read_tokens: int = 0  # With the cached ones.
    miss: CacheMiss | None = None


@dataclass(frozen=True, slots=True)
class Started:
    """A request that the engine has taken."""

    cancel: Callable[[], None]
    prompt_tokens: int
    sampling: Sampling  # With the model's defaults filled in.
    progress: tuple[Progress, ...] = ()  # Of each choice.


@dataclass(frozen=True, slots=True)
class Load:
    running: int = 0
    waiting: int = 0
    active_bytes: int = 0  # Held by running sequences.
    cached_bytes: int = 0  # Held by the prefix cache.
    budget_bytes: int = 0


class QueueFullError(Exception):
    """Too many requests are waiting; the same one may succeed later."""
