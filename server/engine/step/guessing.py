"""Collects what each sequence would guess, and asks the planner how much of that a pass is worth."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

from mlx_fill.fill import planner
from mlx_fill.fill.costs import Costs
from mlx_fill.fill.guess import Guess
from mlx_fill.server.engine.model.model import Output
from mlx_fill.server.engine.step.drafter import Drafter
from mlx_fill.server.engine.step.sequence import Sequence

logger = logging.getLogger(__name__)

Widths = Mapping[Sequence, int]  # The tokens that each sequence brings to a pass.
Guesses = dict[Sequence, Guess]


class Guessing:
    def __init__(self, costs: Costs, drafter: Drafter | None) -> None:
        self._costs = costs
        self._drafter = drafter
        # What each sequence's sources offer, and the length of the sequence when they were asked.
        self._offers: dict[Sequence, tuple[int, Guess]] = {}

    def collect(self, sequences: Collection[Sequence]) -> None:
        """Ask each sequence's sources once for each position, since they learn from what they offered."""
        appetite = planner.appetite(self._costs.curve(_context(sequences)), len(sequences) or 1)
        earlier, self._offers = self._offers, {}
        for sequence in sequences:
            length = sequence.request.length
            if sequence in earlier and earlier[sequence][0] == length:
                self._offers[sequence] = earlier[sequence]
            elif not (sequence.reply.due or sequence.request.over):
                with sequence.request.contained():
                    self._offers[sequence] = length, sequence.reply.propose(appetite)

    def known_width(self, sequence: Sequence) -> int:
        """How many of a few known tokens to feed at once. On some models, narrow passes are cheaper."""
        return planner.cheapest_width(sequence.backlog, self._costs.curve(sequence.cache.length))

    def choose(self, widths: Widths, carriers: Iterable[Sequence]) -> Guesses:
        """The guesses that pay, in a pass with these known tokens. A drafter's have no tokens yet."""
        offers = {sequence: self._best_offer(sequence) for sequence in carriers if sequence in self._offers}
        if not any(offer.chances for offer in offers.values()):
            return {}
        curve = self._costs.curve(_context(widths))
        chosen = planner.choose_widths(list(offers.values()), sum(widths.values()), curve)
        return {
            s: offer.cut(width) for (s, offer), width in zip(offers.items(), chosen, strict=True) if width
        }

    def draft(self, guesses: Guesses) -> Guesses:
        """The same guesses, once the drafter has written its own."""
        ready = {sequence: guess for sequence, guess in guesses.items() if guess.tokens}
        if self._drafter and len(ready) < len(guesses):
            with self._optional_drafter():
                ready |= self._drafter.write({s: guess for s, guess in guesses.items() if s not in ready})
        return ready

    def observe_pass(self, widths: Widths, seconds: float) -> None:
        self._costs.observe(sum(widths.values()), _context(widths), seconds)

    def observe_commit(self, sequence: Sequence, start: int, output: Output) -> None:
        if self._drafter:
            with self._optional_drafter():
                self._drafter.observe(sequence, start, output)

    def _best_offer(self, sequence: Sequence) -> Guess:
        copied = self._offers[sequence][1]
        return max(copied, self._drafter.offer(sequence), key=planner.promise) if self._drafter else copied

    @contextmanager
    def _optional_drafter(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            logger.exception("The drafter failed, so the server goes on without it.")
            self._drafter = None


def _context(sequences: Iterable[Sequence]) -> int:
    return sum(sequence.cache.length for sequence in sequences)
