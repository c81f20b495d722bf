"""Asks each sequence what it would guess, and the planner how much of that a pass is worth."""

from collections.abc import Mapping

from mlx_fill.fill import planner
from mlx_fill.fill.guess import Guess
from mlx_fill.server.engine.draft.small_model import Draft
from mlx_fill.server.engine.step.sequence import Sequence

Widths = Mapping[Sequence, int]  # The known tokens that each sequence brings to a pass.


class Guessing:
    def __init__(self, costs: planner.Costs, draft: Draft | None) -> None:
        self._costs = costs
        self._draft = draft

    def plan(self, widths: Widths) -> dict[Sequence, Guess]:
        """The guesses that pay. One from the draft model has no tokens until it is `written`."""
        curve = self._costs.curve(_context(widths))
        appetite, offers = planner.appetite(curve, len(widths)), {}
        for sequence, width in widths.items():
            if sequence.can_carry(width) and not sequence.reply.due:
                with sequence.contained():
                    offer = sequence.reply.propose(appetite)
                    offers[sequence] = self._draft.better(offer, sequence) if self._draft else offer
        if not any(offer.chances for offer in offers.values()):
            return {}
        chosen = planner.choose_widths(list(offers.values()), sum(widths.values()), curve)
        return {
            s: offer.cut(width) for (s, offer), width in zip(offers.items(), chosen, strict=True) if width
        }

    def written(self, sequence: Sequence, guess: Guess) -> Guess:
        return self._draft.write(sequence, guess) if self._draft and not guess.tokens else guess

    def observe(self, widths: Widths, seconds: float) -> None:
        self._costs.observe(sum(widths.values()), _context(widths), seconds)

    def retire(self, sequence: Sequence) -> None:
        if self._draft:
            self._draft.retire(sequence)


def _context(widths: Widths) -> int:
    return sum(sequence.cache.length for sequence in widths)
