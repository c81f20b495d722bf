"""A model that guesses for the whole batch."""

from collections.abc import Mapping
from typing import Protocol

from mlx_fill.fill.guess import Guess
from mlx_fill.server.engine.model.model import Output
from mlx_fill.server.engine.step.sequence import Sequence
from mlx_fill.server.engine.stock.states import Footprint


class Drafter(Protocol):
    """Its tokens cost time to make, so it first offers odds and a price, and writes only what is ordered.

    What it keeps for a sequence lives in `Cache.draft`, and so is forked and evicted with the cache.
    """

    @property
    def footprint(self) -> Footprint: ...

    def offer(self, sequence: Sequence) -> Guess:
        """Chances and a price, with no tokens."""

    def write(self, orders: Mapping[Sequence, Guess]) -> Mapping[Sequence, Guess]:
        """The ordered parts of its offers, with tokens. It may leave some out."""

    def observe(self, sequence: Sequence, start: int, output: Output) -> None:
        """A pass from position `start` is committed. The tokens that the cache still has are true."""
