"""One value for each sequence of a pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Each:
    """Passes through the model's own code in place of a cache or a mask."""

    items: Sequence[Any]
    widths: Sequence[int]

    def __getitem__(self, index: int) -> "Each":
        return Each([item[index] for item in self.items], self.widths)

    def make_mask(self, _: int, **options: Any) -> "Each":
        masks = [
            item.make_mask(width, **options) for item, width in zip(self.items, self.widths, strict=True)
        ]
        return Each(masks, self.widths)


def pick(number: int, value: Any) -> Any:
    return value.items[number] if isinstance(value, Each) else value
