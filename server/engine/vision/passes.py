"""What a prompt's images change in a pass: its embeddings, its positions, and who attends to whom."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_fill.server.engine.stock import seeing
from mlx_fill.server.engine.vision.family import Family
from mlx_fill.server.values.input import Tile

# A pass's tokens, the embeddings that replace theirs, and each segment's caches.
Inputs = tuple[mx.array, mx.array | None, list[list[Any]]]


def after_images(family: Family, layers: list[Any], start: int, tiles: Sequence[Tile]) -> list[Any]:
    """The caches for a segment of text that begins at `start`."""
    shift = _shift(tiles, start) if tiles and family.rotary_axes else 0
    return seeing.shifted(layers, shift) if shift else layers


@contextmanager
def over_images(
    family: Family,
    model: nn.Module,
    layers: list[Any],
    start: int,
    tokens: mx.array,
    tiles: Sequence[Tile],
    features: Mapping[Tile, mx.array],
) -> Iterator[Inputs]:
    """The inputs for a segment with slots, which must run alone, inside the block.

    `features` are those of the tiles that it overlaps, and `tiles` are all of the prompt's.
    """
    embeddings = seeing.token_table(model)(tokens)
    owners = np.full(tokens.size, -1, np.int32)  # The number of each slot's tile.
    for number, (tile, rows) in enumerate(features.items()):
        first, last = map(int, np.searchsorted(tile.slots, [start, start + tokens.size]))
        places = tile.slots[first:last] - start
        owners[places] = number
        if last > first:
            embeddings[mx.array(places)] = rows[first:last]
    if family.slot_id is not None:
        tokens = mx.where(mx.array(owners) >= 0, family.slot_id, tokens)
    if family.looks_ahead != "never" and tokens.size > 1:
        pairs = np.triu((owners[:, None] == owners) & (owners >= 0))
        layers = seeing.opened(layers, mx.array(pairs), family.looks_ahead == "in windows")
    axes = family.rotary_axes
    with seeing.on_grid(model, _positions(tiles, start, tokens.size), axes) if axes else nullcontext():
        yield tokens, embeddings, [layers]


def _shift(tiles: Sequence[Tile], position: int) -> int:
    """On a grid, an image takes up only as many positions as its longer side has slots."""
    return sum(_span(tile) - len(tile.slots) for tile in tiles if tile.end <= position)


def _span(tile: Tile) -> int:
    columns = tile.image.layout.columns
    return max(len(tile.slots) // columns, columns)


def _positions(tiles: Sequence[Tile], start: int, width: int) -> mx.array:
    """Time, row and column of each token. Text has one position on all three."""
    places = np.arange(start, start + width)
    positions = np.tile(places, (3, 1))
    for tile in tiles:
        positions[:, places >= tile.end] += _span(tile) - len(tile.slots)
        if tile.overlaps(start, start + width):
            inside = (places >= tile.start) & (places < tile.end)
            rows, columns = np.divmod(places[inside] - tile.start, tile.image.layout.columns)
            positions[:, inside] = (
                tile.start + _shift(tiles, tile.start) + np.stack([0 * rows, rows, columns])
            )
    return mx.array(positions.astype(np.int32))
