"""What a drafter's tokens cost, and whether the planner has any use for them."""

import logging
from collections import deque
from statistics import median

from mlx_fill.configs.curves import DRAFT_PRICE

logger = logging.getLogger(__name__)

_TIMINGS = 5
_TRIAL_STEPS = 32  # An idle drafter writes one token this often, so that its odds and price stay true.
_DROPPED_AFTER = 3  # Trials in a row.
_BACK_AFTER = 64  # Orders in a row.


class DraftCost:
    def __init__(self) -> None:
        self._prices = deque([DRAFT_PRICE] * _TIMINGS, _TIMINGS)
        self._idle_steps = 0.0
        self._streak = 0  # Orders since the last trial, or minus the trials since the last order.
        self._dropped = False

    @property
    def price(self) -> float:
        """Of one token, in single steps."""
        return median(self._prices)

    @property
    def trial_is_due(self) -> bool:
        return self._idle_steps >= _TRIAL_STEPS

    def note_step(self, share: float) -> None:
        """One sequence, which is this share of the batch, has made a step."""
        self._idle_steps += share

    def note_draft(self, price: float, was_trial: bool, first_chance: float) -> None:
        self._prices.append(price)
        self._idle_steps = 0.0
        self._streak = min(self._streak, 0) - 1 if was_trial else max(self._streak, 0) + 1
        if self._streak == (_BACK_AFTER if self._dropped else -_DROPPED_AFTER):
            self._dropped = not self._dropped
            logger.info(
                "Drafting %s: %.0f%% of first tokens are right, and each costs %.2f of a step to draft.",
                "does not pay here, and is dropped until it does" if self._dropped else "pays again",
                100 * first_chance,
                self.price,
            )
