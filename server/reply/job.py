"""All that the engine is told about one reply."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mlx_fill.fill.filler import Filler
from mlx_fill.parsers import Parser
from mlx_fill.server.reply.constraint import Constraint
from mlx_fill.server.values.generation import Limits, Progress, Sampling, Update
from mlx_fill.server.values.input import Input
from mlx_fill.server.values.outline import Outline


@dataclass(frozen=True, slots=True)
class Job:
    input: Input
    choice: int
    sampling: Sampling  # With the defaults filled in.
    limits: Limits  # `max_tokens` is set, and fits the context.
    parser: Parser
    filler: Filler
    constraint: Constraint | None
    asserts: bool  # Whether the constraint's forced tokens skip their passes.
    single_call: bool  # Whether the reply ends with its first call.
    deliver: Callable[[Update], None]
    # Once the reply is over, gives a job that reads the history as the next turn will send it. It is slow.
    next_turn: "Callable[[], Job | None] | None" = None
    outline: Outline = field(default_factory=Outline)
    progress: Progress = field(default_factory=Progress)
