"""Recurrent state: stacked, so that a batch runs a layer once, and able to go back within its last pass.

A state cannot be trimmed. To go back, the layer is run again on fewer tokens, from the state before the
pass. Its projections are at hand and its output is never evaluated, so only the recurrence costs.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import ArraysCache

from mlx_fill.server.engine.stock.each import Group
from mlx_fill.server.engine.stock.hooks import Call
from mlx_fill.server.engine.stock.projections import Share

State = list[Any]  # Arrays whose first axis is the batch; None before the first token.


class Blank(Enum):
    """An argument that is made anew for each replay. A recording that held its stack would be a cycle."""

    CACHE = auto()
    MASK = auto()


@dataclass(frozen=True, slots=True)
class Recording:
    """One call of a recurrent module."""

    stock: Call
    module: nn.Module
    share: Share
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def replay(self, stack: "Stack") -> None:
        blanks = {Blank.CACHE: stack, Blank.MASK: stack.make_mask(self.share.x.shape[1])}
        filled = self._map(lambda value: blanks[value] if isinstance(value, Blank) else value)
        share = Share(self.share.x, self.share.projected)  # A new one, since it will hold the output.
        share.run(self.stock, self.module, filled.args, filled.kwargs)

    def only(self, index: int, width: int) -> "Recording":
        """For the first `width` tokens of one sequence."""

        def cut(value: Any) -> Any:
            has_tokens = isinstance(value, mx.array) and value.shape[:2] == self.share.x.shape[:2]
            return value[index : index + 1, :width] if has_tokens else value

        return replace(self._map(cut), share=self.share.map(cut))

    def _map(self, change: Callable[[Any], Any]) -> "Recording":
        kwargs = {name: change(value) for name, value in self.kwargs.items()}
        return replace(self, args=[change(value) for value in self.args], kwargs=kwargs)


class Stack(ArraysCache):  # type: ignore[misc]
    """One layer's states for the sequences of a group, during and after one pass. The model sees this."""

    cache: State

    def __init__(self, state: State, widths: Sequence[int] = (0,)) -> None:
        super().__init__(len(state))
        self.cache = _handles(state)
        self.widths = widths
        self.before: State = []
        self.recordings: list[Recording] = []
        self.members: list[weakref.ref[RecurrentCache]] = []
        if min(widths) < max(widths):
            self.prepare(lengths=list(widths))

    @cached_property
    def bytes_each(self) -> int:
        return sum(array.nbytes for array in self.held()) // len(self.widths)

    def arrays(self) -> list[mx.array]:
        return _arrays(self.cache)

    def held(self) -> list[mx.array]:
        """The states, and what is kept to undo the pass."""
        recorded = [array for recording in self.recordings for array in recording.share.arrays()]
        return [*self.arrays(), *_arrays(self.before), *recorded]

    def begin_recording(self) -> None:
        self.before = self.before or _handles(self.cache)

    def release_activations(self, output: mx.array) -> mx.array:
        """Copy the state out of a wide pass as soon as `output` is computed, which is given back."""
        self.cache = _compact(self.cache)
        tied: mx.array = mx.depends(output, self.arrays())
        return tied

    def after(self, kept: Sequence[int]) -> State:
        """Every state as it stood after the first `kept` tokens of its segment."""
        if tuple(kept) == tuple(self.widths):
            return self.cache
        stack = Stack(self.before, kept)
        stack.prepare(lengths=list(kept))
        return stack._replayed(self.recordings)

    def one_after(self, index: int, kept: int) -> State:
        """The same for one sequence. It shares the stack's memory."""
        if kept == self.widths[index]:
            return self._slice(self.cache, index)
        recordings = [recording.only(index, kept) for recording in self.recordings if kept]
        return Stack(self._slice(self.before, index))._replayed(recordings)

    def only(self, index: int) -> "Stack":
        """One sequence's part, which can still go back, in memory of its own."""
        width = self.widths[index]
        stack = Stack(_compact(self._slice(self.cache, index)), (width,))
        stack.before = _compact(self._slice(self.before, index))
        for own in (recording.only(index, width) for recording in self.recordings):
            stack.recordings.append(replace(own, share=own.share.map(mx.contiguous)))
        return stack

    def _slice(self, state: State, index: int) -> State:
        return state if len(self.widths) == 1 else _map(lambda x: x[index : index + 1], state)

    def _replayed(self, recordings: Sequence[Recording]) -> State:
        for recording in recordings:
            recording.replay(self)
        return self.cache


class RecurrentCache:
    """One sequence's state in one layer: a place in a stack, less the tokens that were undone since.

    Undoing only counts, so that the next pass can make up for all of a batch's wrong guesses in one replay.
    """

    def __init__(self, state: State) -> None:
        self.move(Stack(state), 0)

    def move(self, stack: Stack, index: int) -> None:
        self.stack, self.index, self.kept = stack, index, stack.widths[index]

    @property
    def nbytes(self) -> int:
        """With what is kept to undo the last pass."""
        return self.stack.bytes_each

    @property
    def state(self) -> tuple[State, None, None]:
        """As mlx-lm's `ArraysCache` has it."""
        return self.stack.one_after(self.index, self.kept), None, None

    @state.setter
    def state(self, state: Sequence[Any]) -> None:
        self.move(Stack(state[0]), 0)

    def trim(self, back: int) -> None:
        self.kept = self._without(back)

    def earlier(self, back: int) -> "RecurrentCache":
        return RecurrentCache(_compact(self.stack.one_after(self.index, self._without(back))))

    def forget(self) -> None:
        """Let go of the pass, and with it of the other sequences' states."""
        if self.stack.recordings:
            self.move(self.earlier(0).stack, 0)
            mx.async_eval(self.stack.arrays())

    def ignores_padding(self) -> bool:
        """Whether padding leaves the states of its stack exactly as they were. Some layers let them decay."""
        after = self.stack.after([0] * len(self.stack.widths))
        pairs = zip(_arrays(self.stack.before), _arrays(after), strict=True)
        return all(mx.array_equal(old, new).item() for old, new in pairs)

    def _without(self, back: int) -> int:
        if back and (back > self.kept or not self.stack.recordings):
            raise ValueError("those tokens were not recorded")
        return self.kept - back


def restack(caches: Sequence[RecurrentCache], groups: Sequence[Group], pads: bool) -> None:
    """Before a pass, give each group of one layer's caches a new stack."""
    shared = {id(cache.stack): cache.stack for cache in caches if len(cache.stack.widths) > 1}
    for group in groups:
        members = caches[group.first : group.first + len(group.widths)]
        stack = Stack(_stacked(members, pads), group.widths)
        stack.members = [weakref.ref(member) for member in members]
        for index, member in enumerate(members):
            member.move(stack, index)
    # A sequence that sits this pass out would otherwise keep all of its old stack alive.
    for old in shared.values():
        for reference in old.members:
            if (absent := reference()) and absent.stack is old:
                absent.stack, absent.index = old.only(absent.index), 0
                mx.async_eval(absent.stack.held())


def _stacked(members: Sequence[RecurrentCache], pads: bool) -> State:
    if len(members) == 1:
        return members[0].state[0]
    old, kept = members[0].stack, tuple(member.kept for member in members)
    same = len(members) == len(old.widths) and all(
        member.stack is old and member.index == index for index, member in enumerate(members)
    )
    # Some layers have a kernel of their own for a single token, which takes no mask.
    if same and (kept == old.widths or (pads and max(old.widths) > 1)):
        return old.after(kept)
    states = [member.state[0] for member in members]
    stacked: State = tree_map(lambda *xs: None if xs[0] is None else mx.concatenate(xs), *states)
    return stacked


def _map(change: Callable[[mx.array], mx.array], state: State) -> State:
    return [change(x) if isinstance(x, mx.array) else x and _map(change, x) for x in state]


def _arrays(state: State) -> list[mx.array]:
    return [x for _, x in tree_flatten(state) if x is not None]


def _handles(state: State) -> State:
    # Assignment into an array changes it through every alias; a copied handle keeps the old value.
    return _map(copy.copy, state)


def _compact(state: State) -> State:
    # A state is often a slice of a stack or of a pass's activations, and would keep all of them alive.
    return _map(mx.contiguous, state)
