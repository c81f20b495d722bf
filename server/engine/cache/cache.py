"""One sequence's cache, across all layers: undo, checkpoints and forks."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import mlx.core as mx

from mlx_fill.server.engine.stock import states
from mlx_fill.server.engine.stock.states import Layer, Nesting
from mlx_fill.server.values.generation import Mark

# These still mean something to a fork that starts after them.
_INHERITED = (Mark.OPENING, Mark.QUESTION, Mark.FORK)
_PROMPT_ENDS = (Mark.QUESTION, Mark.TURN)
_IN_REPLY = (Mark.SECTION, Mark.RECENT)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    position: int
    mark: Mark
    layers: tuple[Layer, ...]  # Those that cannot be trimmed.

    @cached_property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)


class DraftState(Protocol):
    """What a drafter keeps for one sequence. It may lag behind the model, and holds no unverified token."""

    @property
    def nbytes(self) -> int: ...

    def up_to(self, position: int) -> "DraftState | None":
        """An independent copy that holds nothing after `position`, if there can be one."""


class Cache:
    """Attention over the whole context can be cut anywhere. Windows and recurrent state cannot:
    they go back only within the last pass, or to a checkpoint.
    """

    def __init__(self, layers: list[Layer], nesting: Nesting) -> None:
        self.layers = layers
        self._nesting = nesting
        self._stateful = [at for at, layer in enumerate(layers) if not states.trims(layer)]
        self.length = 0
        self.checkpoints: list[Checkpoint] = []
        self.draft: DraftState | None = None
        self._forked_at = 0
        # The kind of place at which this prompt parted from the last turn, as the next one probably will.
        self.parted_at: Mark | None = None

    @property
    def stateful(self) -> bool:
        return bool(self._stateful)

    @property
    def nbytes(self) -> int:
        """Without checkpoints, which forks share."""
        return sum(layer.nbytes for layer in self.layers) + (self.draft.nbytes if self.draft else 0)

    def arrays(self) -> list[mx.array]:
        return [array for layer in self.layers for array in states.arrays(layer)]

    def begin_pass(self, room_tokens: int) -> list[Any]:
        """The caches as the model takes them. The pass before can no longer be undone."""
        for layer in self.layers:
            states.forget_pass(layer)
            states.reserve(layer, room_tokens)
        return states.nested(self.layers, self._nesting)

    def rewind(self, position: int) -> None:
        """Undo tokens of the last pass."""
        if back := self.length - position:
            self.layers = [states.rewound(layer, back) for layer in self.layers]
            self.length = position

    def forget_pass(self) -> None:
        """Free what was kept to undo the last pass."""
        for layer in self.layers:
            states.forget_pass(layer)

    def checkpoint(self, position: int, mark: Mark) -> None:
        """Keep the state at a position within the last pass, or at its end, in place of an older one.

        It takes no memory before `evaluate_checkpoints`, so it can be dropped first if there is no room.
        """
        if not self._stateful or not position:
            return
        layers = tuple(states.earlier(self.layers[at], self.length - position) for at in self._stateful)
        self._add(Checkpoint(position, mark, layers))

    def keep_recent_checkpoint(self) -> None:
        """A section of the reply has ended, so the rolling checkpoint stays where it is."""
        if self.checkpoints and self.checkpoints[-1].mark is Mark.RECENT:
            recent = self.checkpoints[-1]
            if recent.position > self._forked_at:  # An earlier one is shared with other caches.
                self._add(replace(self.checkpoints.pop(), mark=Mark.SECTION))

    def _add(self, point: Checkpoint) -> None:
        alike = [old for old in self.checkpoints if old.mark is point.mark]
        # A reply may have two sections that history spells differently: its answer, and its calls.
        stale = alike[:-1] if point.mark is Mark.SECTION else alike
        self.checkpoints = [*(old for old in self.checkpoints if old not in stale), point]

    def evaluate_checkpoints(self) -> None:
        """Until then, each one keeps the whole pass alive that it was cut from."""
        mx.async_eval([states.arrays(layer) for point in self.checkpoints for layer in point.layers])

    def needed_checkpoint(self) -> Checkpoint | None:
        """The one from which the next turn is likeliest to start, going by where this one parted."""
        choices: list[tuple[Mark, ...]]
        if self.parted_at in _IN_REPLY:
            choices = [(self.parted_at,), _IN_REPLY, _PROMPT_ENDS]
        elif self.parted_at in _PROMPT_ENDS:
            choices = [_PROMPT_ENDS]
        else:  # History has so far come back as it was written, and may until the user speaks again.
            choices = [(Mark.QUESTION,), _PROMPT_ENDS]
        # The last reply's own checkpoint has served its turn.
        latest_first = [
            point
            for point in reversed(self.checkpoints)
            if point.position > self._forked_at or point.mark not in _IN_REPLY
        ]
        return next((point for marks in choices for point in latest_first if point.mark in marks), None)

    def spare_checkpoints(self) -> list[Checkpoint]:
        """All but the needed one. Those that other conversations start from come last."""
        needed = self.needed_checkpoint()
        spare = [point for point in self.checkpoints if not needed or point.position != needed.position]
        return sorted(spare, key=lambda point: point.mark in _INHERITED)

    def drop_checkpoint(self, position: int) -> None:
        self.checkpoints = [point for point in self.checkpoints if point.position != position]

    def reach(self, shared: int) -> int:
        """The furthest position, up to `shared`, from which a fork can start."""
        if shared >= self.length or not self._stateful:
            return min(shared, self.length)
        return max((point.position for point in self.checkpoints if point.position <= shared), default=0)

    def fork(self, position: int) -> Self:
        """An independent cache at a position that `reach` gave."""
        start = next((point for point in self.checkpoints if point.position == position), None)
        twin = copy.copy(self)
        twin.length = twin._forked_at = position
        twin.parted_at = start.mark if start else None
        twin.draft = self.draft.up_to(position) if self.draft else None
        twin.checkpoints = [
            point
            for point in self.checkpoints
            if point.position == position or (point.position < position and point.mark in _INHERITED)
        ]
        twin.layers = [states.cut(layer, position) if states.trims(layer) else layer for layer in self.layers]
        for number, at in enumerate(self._stateful):
            twin.layers[at] = states.earlier(start.layers[number] if start else self.layers[at], 0)
        return twin
