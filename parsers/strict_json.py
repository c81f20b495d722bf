"""Reads JSON without Python's extensions to it."""

import json
import math
from typing import Any


def strict_json(text: str) -> Any:
    """Raises `ValueError`, also for the numbers that Python reads and no JSON can carry back."""
    return json.loads(text, parse_float=_finite, parse_constant=_finite)


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number[:20]} is not a finite number")
    return value
