"""Says how a network's token states become one vector or one score."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, slots=True)
class Pooled:
    """A vector, not yet normalised."""

    pooling: Mapping[str, Any]  # As in sentence-transformers' file.
    dense_folders: tuple[Path, ...] = ()


@dataclass(frozen=True, slots=True)
class Classified:
    """The logit of a classifier with one label."""


@dataclass(frozen=True, slots=True)
class Judged:
    """How much likelier a language model is to go on with one token than with another, as log odds."""

    yes_token: int
    no_token: int


Readout = Pooled | Classified | Judged
