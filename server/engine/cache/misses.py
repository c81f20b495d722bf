"""Says why a prompt got less from the prefix cache than it might have."""

from collections.abc import Iterable

import numpy as np

from mlx_fill.server.engine.cache.prefixes import Entry, shared_length
from mlx_fill.server.values.generation import CacheMiss
from mlx_fill.server.values.outline import Outline

_FEW_TOKENS = 32  # Unrelated prompts may share this many, and reading them again costs little.


def explain_miss(
    entries: Iterable[Entry], keys: np.ndarray, outline: Outline, reused: int
) -> CacheMiss | None:
    """None if the prompt repeats or continues a cached conversation, and resumes where that ends."""
    shared, common_parts, nearest = max(
        ((shared_length(e.keys, keys[:-1]), len(e.outline.digests & outline.digests), e) for e in entries),
        key=lambda likeness: likeness[:2],
        default=(0, 0, None),
    )
    if reused > shared or reused == len(keys) - 1:  # From disk, or whole.
        return None
    answered = outline.messages[: outline.answered_messages]
    has_answered = nearest is not None and nearest.outline.messages[: len(answered)] == answered
    if answered and not (has_answered and nearest and nearest.outline.tools == outline.tools):
        return CacheMiss("evicted", shared)
    if nearest is None or (shared < _FEW_TOKENS and not common_parts):
        return CacheMiss("new", shared)
    diverged = shared < min(len(nearest.keys), len(keys) - 1)
    place = outline.place_of_change(nearest.outline, shared) if diverged else ""
    if shared >= reused + _FEW_TOKENS:
        return CacheMiss("no_checkpoint", shared, place)
    return CacheMiss("diverged", shared, place) if diverged else None
