"""A model that guesses for the whole batch."""

from collections.abc import Mapping
from typing import Protocol

from mlx_fill.fill.guess import Draft
from mlx_fill.server.engine.model.model import Output
from mlx_fill.server.engine.step.sequence import Sequence
from mlx_fill.server.engine.stock.states import Footprint


class Drafter(Protocol):
    """Its tokens cost time to make, so it writes only as many as are ordered.

    What it keeps for a sequence lives in `Cache.draft`, and so is forked and evicted with the cache.
    """

    @property
    def description(self) -> str: ...

    @property
    def footprint(self) -> Footprint: ...

    def can_follow(self, sequence: Sequence) -> bool:
        """Whether it can draft what comes after the sequence's known tokens."""

    def write(self, depths: Mapping[Sequence, int]) -> Mapping[Sequence, Draft]:
        """That many tokens for each sequence. It may leave some sequences out."""

    def observe(self, sequence: Sequence, start: int, output: Output) -> None:
        """A pass from position `start` is committed. The tokens that the cache still has are true."""
