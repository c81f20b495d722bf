"""What a model is given to read."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlx_fill.server.values.generation import Mark

Pixels = Mapping[str, np.ndarray]  # What a vision tower takes for one tile.


@dataclass(frozen=True, slots=True)
class Layout:
    """How an image stands in a prompt. A *slot* is a position whose embedding comes from the vision tower."""

    text: str  # With one slot token for each unbroken run of slots.
    runs: tuple[int, ...]  # The slots in each.
    tiles: int = 1  # The tower sees each tile apart, and each fills an equal share of the slots.
    columns: int = 0  # The slots in a row, for a model whose positions have rows and columns.


@dataclass(frozen=True, slots=True, eq=False)
class Image:
    key: bytes  # Differs with the picture, and with the settings that it was prepared under.
    layout: Layout
    pixels: Callable[
        [int], Pixels
    ]  # Of the tile with this number. It decodes the picture again if it has to.


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    """One run of the vision tower: a whole image, or a part of one."""

    image: Image
    number: int
    slots: np.ndarray  # Positions in the prompt, in order.

    @property
    def key(self) -> bytes:
        return self.image.key + self.number.to_bytes(2)

    @property
    def start(self) -> int:
        return int(self.slots[0])

    @property
    def end(self) -> int:
        return int(self.slots[-1]) + 1

    def overlaps(self, start: int, end: int) -> bool:
        return start < self.end and self.start < end


@dataclass(frozen=True, slots=True, eq=False)
class Input:
    ids: np.ndarray
    keys: np.ndarray  # What caches compare, one for each id. They differ only where an id does not say all.
    marks: Mapping[int, Mark]  # The positions at which a later prompt may part from this one.
    tiles: Sequence[Tile] = ()

    @classmethod
    def of(cls, ids: Sequence[int], marks: Mapping[int, Mark], tiles: Sequence[Tile] = ()) -> "Input":
        """A slot's key is drawn from its picture's hash, and is negative, so that it equals no token's."""
        array = np.array(ids, np.int32)
        keys = array.copy() if tiles else array
        for tile in tiles:
            bits = np.frombuffer(hashlib.shake_128(tile.key).digest(4 * len(tile.slots)), "<i4")
            keys[tile.slots] = bits | np.int32(-(2**31))
        return cls(array, keys, marks, tiles)
