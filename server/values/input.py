"""What a model is given to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlx_fill.server.values.generation import Mark


@dataclass(frozen=True, slots=True, eq=False)
class Input:
    ids: np.ndarray
    keys: np.ndarray  # What caches compare, one for each id. They differ only where an id does not say all.
    marks: Mapping[int, Mark]  # The positions at which a later prompt may part from this one.

    @classmethod
    def of_text(cls, ids: Sequence[int], marks: Mapping[int, Mark]) -> "Input":
        array = np.array(ids, np.int32)
        return cls(array, array, marks)
