"""Collects what each sequence would guess, and asks the planner how much of that a pass is worth."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from mlx_fill.fill import planner
from mlx_fill.fill.costs import Costs
from mlx_fill.fill.draft_cost import DraftCost
from mlx_fill.fill.guess import Draft, Guess
from mlx_fill.server.engine.model.model import Output
from mlx_fill.server.engine.step.drafter import Drafter
from mlx_fill.server.engine.step.sequence import Sequence

logger = logging.getLogger(__name__)

Widths = Mapping[Sequence, int]  # The tokens that each sequence brings to a pass.
Guesses = dict[Sequence, Guess]

_DEEPEST = 6
_SURE = 0.95  # A drafter has little to add to a guess whose first token is this likely.


@dataclass(frozen=True, slots=True)
class Choice:
    """What is worth guessing in a pass, before the drafter has written anything."""

    widths: Widths
    offers: Guesses
    guesses: Guesses  # The parts of the offers that pay. With tokens to draft, they are chosen afterwards.
    depths: Mapping[Sequence, int]  # The tokens to draft.
    is_trial: bool = False  # The drafts are not expected to pay.

    def __bool__(self) -> bool:
        return bool(self.guesses or self.depths)


class Guessing:
    def __init__(self, costs: Costs, drafter: Drafter | None) -> None:
        self._costs = costs
        self._drafter = drafter
        self._draft_cost = DraftCost()
        # What each sequence's sources offer, and the length of the sequence when they were asked.
        self._offers: dict[Sequence, tuple[int, Guess]] = {}

    def collect(self, sequences: Collection[Sequence]) -> None:
        """Ask each sequence's sources once for each position, since they learn from what they offered."""
        appetite = planner.appetite(self._costs.curve(_context(sequences)), len(sequences) or 1)
        if self._drafter:  # An unlikely copy is worth having, since the drafter may agree with it.
            appetite = appetite._replace(floor=0.0)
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

    def choose(self, widths: Widths, carriers: Iterable[Sequence]) -> Choice:
        """For a pass with these known tokens, in which the carriers may have guesses."""
        offers = {sequence: self._offers[sequence][1] for sequence in carriers if sequence in self._offers}
        outlooks = {s: outlook for s, offer in offers.items() if (outlook := self._outlook(s, offer))}
        ordered = self._paying(offers | outlooks, widths) if outlooks else {}
        depths = {sequence: len(ordered[sequence].chances) for sequence in outlooks if sequence in ordered}
        if outlooks and not depths and self._draft_cost.trial_is_due:
            return Choice(widths, offers, {}, dict.fromkeys(outlooks, 1), is_trial=True)
        return Choice(widths, offers, {} if depths else self._paying(offers, widths), depths)

    def draft(self, choice: Choice) -> Guesses:
        """The guesses that pay, once the drafter's tokens have joined the offers."""
        joined, price = {}, 0.0
        with self._optional_drafter():
            for sequence, draft in self._write(choice).items():
                joined[sequence] = sequence.reply.join(draft, choice.offers[sequence])
                price += len(draft.tokens) * self._draft_cost.price
        return self._paying(choice.offers | joined, choice.widths, price) if choice.depths else choice.guesses

    def observe_pass(self, widths: Widths, seconds: float) -> None:
        self._costs.observe(sum(widths.values()), _context(widths), seconds)

    def observe_commit(self, sequence: Sequence, start: int, output: Output) -> None:
        if self._drafter:
            self._draft_cost.note_step(1 / max(len(self._offers), 1))
            with self._optional_drafter():
                self._drafter.observe(sequence, start, output)

    def _paying(self, offers: Guesses, widths: Widths, drafted: float = 0.0) -> Guesses:
        if not any(offer.chances for offer in offers.values()):
            return {}
        curve = self._costs.curve(_context(widths))
        chosen = planner.choose_widths(list(offers.values()), sum(widths.values()), curve, drafted)
        return {
            s: offer.cut(width) for (s, offer), width in zip(offers.items(), chosen, strict=True) if width
        }

    def _outlook(self, sequence: Sequence, offer: Guess) -> Guess | None:
        """The chances and price of tokens that are not yet drafted."""
        depth, is_sure = min(_DEEPEST, sequence.reply.room - 1), offer.chances and offer.chances[0] >= _SURE
        if is_sure or depth < 1 or not (self._drafter and self._drafter.can_follow(sequence)):
            return None
        return Guess((), sequence.reply.job.filler.draft_chances(depth), price=self._draft_cost.price)

    def _write(self, choice: Choice) -> Mapping[Sequence, Draft]:
        if not (self._drafter and choice.depths):
            return {}
        started = time.perf_counter()
        drafts = self._drafter.write(choice.depths)
        if drafts:
            seconds = (time.perf_counter() - started) / sum(len(draft.tokens) for draft in drafts.values())
            price = self._costs.draft_price(seconds, _context(choice.widths))
            [first_chance] = next(iter(drafts)).reply.job.filler.draft_chances(1)
            self._draft_cost.note_draft(price, choice.is_trial, first_chance)
        return drafts

    @contextmanager
    def _optional_drafter(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            logger.exception("The drafter failed, so the server goes on without it.")
            self._drafter = None


def _context(sequences: Iterable[Sequence]) -> int:
    return sum(sequence.cache.length for sequence in sequences)
