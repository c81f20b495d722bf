"""What a pass costs by its width in tokens."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from types import MappingProxyType

Curve = Sequence[tuple[int, float]]

# In single steps, 4-bit weights, as Rapid-MLX's source publishes them. Points marked as assumed
# extend the measured ones: 13 to 32 tokens cost nearly the same, and each further 32 as much again.
MAC_CURVES: Mapping[str, Curve] = MappingProxyType(
    {
        # Qwen3.8-27B. Assumed: 64.
        "m4-pro": ((1, 1.0), (2, 1.04), (9, 3.93), (13, 4.96), (32, 5.12), (33, 9.69), (64, 10.24)),
        # Qwen3.5-4B. Assumed: 32 (on the slope from 8 to 16), 33 and 64.
        "m2-pro": (
            (1, 1.0),
            (2, 1.69),
            (4, 3.09),
            (8, 5.91),
            (16, 6.15),
            (32, 6.63),
            (33, 12.55),
            (64, 13.26),
        ),
    }
)
# Assumed: a drafted token's cost in single steps. A head's layer and its part of the LM head are 3% of
# Qwen3.8-27B's weights and 7% of Qwen3.5-4B's, and reading the token stops the device for a moment.
DRAFT_PRICE = 0.08


def cost_of(curve: Curve, width: int) -> float:
    """Straight between the curve's points, and in proportion beyond the last."""
    at = bisect_left(curve, (width,))
    if at == len(curve):
        return curve[-1][1] * width / curve[-1][0]
    (left, low), (right, high) = curve[max(at - 1, 0)], curve[at]
    return high if width >= right or left == right else low + (high - low) * (width - left) / (right - left)
