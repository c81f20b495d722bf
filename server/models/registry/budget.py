"""Divides one memory budget among the models, once, so that no model's context changes while it is served."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

from mlx_fill.configs.errors import UserError


@dataclass(frozen=True, eq=False, slots=True)
class Demand:
    name: str
    weight_bytes: int
    room_bytes: int | None  # For caches and activations. None takes a share of what is left.
    pinned: bool = False

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + (self.room_bytes or 0)


def divide(budget_bytes: int, demands: Sequence[Demand]) -> list[int]:
    """Each model's room beside its weights. Every model then fits with its company, pinned ones included."""
    rooms = {demand: demand.room_bytes or budget_bytes for demand in demands}
    for demand in demands:
        company = _company(demand, demands, budget_bytes)
        left = budget_bytes - sum(member.fixed_bytes for member in company)
        # A token's cache grows about as the square root of a model's size, so contexts come out alike.
        parts = {member: sqrt(member.weight_bytes + 1) for member in company if member.room_bytes is None}
        for member, part in parts.items():
            rooms[member] = min(rooms[member], int(left * part / sum(parts.values())))
    return [rooms[demand] for demand in demands]


def _company(demand: Demand, demands: Sequence[Demand], budget_bytes: int) -> list[Demand]:
    """The model, the pinned ones, and others for as long as they leave half of the rest to caches."""
    company = [other for other in demands if other is demand or other.pinned]
    needed = sum(member.fixed_bytes for member in company)
    if needed >= budget_bytes:
        names = " and the pinned ".join(m.name for m in sorted(company, key=lambda m: m is not demand))
        raise UserError(
            f"{names} would take {needed / 1e9:.3g} GB, and all models together may have "
            f"{budget_bytes / 1e9:.3g} GB. See --total-memory-gb."
        )
    offered = (budget_bytes - needed) // 2
    # Those of a fixed size come first. They are mostly encoders, which an agent calls between two turns.
    for other in sorted(demands, key=lambda other: (other.room_bytes is None, -other.fixed_bytes)):
        if other not in company and other.fixed_bytes <= offered:
            company.append(other)
            offered -= other.fixed_bytes
    return company
