"""Which tokens of a pass go together, and values that differ between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import mlx.core as mx


@dataclass(frozen=True)
class Group:
    """Neighbouring segments that a module takes in one call, as a batch that is padded on the right."""

    first: int  # The number of its first segment.
    start: int  # The place of its first token in the pass.
    widths: tuple[int, ...]

    @cached_property
    def width(self) -> int:
        return max(self.widths)

    @cached_property
    def end(self) -> int:
        return self.start + sum(self.widths)

    @cached_property
    def padded(self) -> bool:
        return min(self.widths) < self.width

    def take(self, whole: mx.array) -> mx.array:
        """From (1, the pass's tokens, size) to (segments, width, size)."""
        if self.padded:
            return mx.take(whole.squeeze(0), self._places, axis=0)
        own = whole if self.end - self.start == whole.shape[1] else whole[:, self.start : self.end]
        return own.reshape(len(self.widths), self.width, *whole.shape[2:])

    def flatten(self, batch: mx.array) -> mx.array:
        """From (segments, width, size) to (1, the group's tokens, size)."""
        flat = batch.reshape(1, -1, *batch.shape[2:])
        return mx.take(flat, self._unpadded, axis=1) if self.padded else flat

    @cached_property
    def _places(self) -> mx.array:
        """A segment is padded with its own last token, so that no sequence sees another's numbers."""
        starts = accumulate(self.widths[:-1], initial=self.start)
        return mx.array(
            [
                [start + min(at, width - 1) for at in range(self.width)]
                for start, width in zip(starts, self.widths, strict=True)
            ]
        )

    @cached_property
    def _unpadded(self) -> mx.array:
        return mx.array([n * self.width + at for n, width in enumerate(self.widths) for at in range(width)])


def groups_of(widths: Sequence[Sequence[int]]) -> list[Group]:
    groups, first, start = [], 0, 0
    for own in widths:
        groups.append(Group(first, start, tuple(own)))
        first, start = first + len(own), start + sum(own)
    return groups


@dataclass(frozen=True, slots=True)
class Each:
    """One value for each group. It passes through the model's own code in place of a cache."""

    items: Sequence[Any]
    groups: Sequence[Group]

    def __getitem__(self, index: int) -> "Each":
        return Each([item[index] for item in self.items], self.groups)

    def make_mask(self, _: int, **options: Any) -> "Masks":
        pairs = zip(self.items, self.groups, strict=True)
        return Masks([item.make_mask(group.width, **options) for item, group in pairs], self.groups)


class Masks(Each):
    """Passes through the model's own code in place of a mask."""


def pick(number: int, value: Any) -> Any:
    return value.items[number] if isinstance(value, Each) else value
