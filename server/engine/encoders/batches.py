"""Groups texts of like length, so that a pass is small and little of it is padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int32]

PASS_TOKENS = 2048  # Padding included. A longer text has a pass to itself.
_SHORTEST_SHARE = 0.75  # Of the longest text in the pass.


@dataclass(frozen=True, slots=True)
class TokenizedText:
    ids: Integers
    second_segment: int | None = None  # Where token type 1 begins, for a model that tells a pair apart so.


@dataclass(frozen=True, slots=True)
class PaddedTexts:
    """Padded on the right, so that no token's position depends on the other texts."""

    ids: Integers
    mask: Integers
    types: Integers


def group_by_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """The indices for each pass."""
    group: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        longest = lengths[group[0]] if group else 0
        if (len(group) + 1) * longest > PASS_TOKENS or lengths[index] < _SHORTEST_SHARE * longest:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def pad(texts: Sequence[TokenizedText]) -> PaddedTexts:
    ids, mask, types = np.zeros((3, len(texts), max(len(text.ids) for text in texts)), np.int32)
    for row, text in enumerate(texts):
        length = len(text.ids)
        ids[row, :length] = text.ids
        mask[row, :length] = 1
        if text.second_segment is not None:
            types[row, text.second_segment : length] = 1
    return PaddedTexts(ids, mask, types)
