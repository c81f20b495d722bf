"""Gives each image its place in a rendered prompt: first its text, and then a position for each slot."""

from collections.abc import Sequence

import numpy as np

from mlx_fill.server.values.conversation import RequestError
from mlx_fill.server.values.input import Image, Tile


def laid_out(text: str, markup: str, images: Sequence[Image]) -> str:
    """The text with each image's layout in place of the template's markup."""
    first, *later = text.split(markup)
    if len(later) != len(images):
        raise RequestError(f"The chat template shows {len(later)} of {len(images)} images.", "messages")
    return first + "".join(image.layout.text + rest for image, rest in zip(images, later, strict=True))


def with_slots(ids: Sequence[int], slot_id: int, images: Sequence[Image]) -> tuple[list[int], list[Tile]]:
    """Repeats each slot token for its whole run. Tokenising every slot would take far longer."""
    short, repeats = np.array(ids), np.ones(len(ids), int)
    repeats[short == slot_id] = [run for image in images for run in image.layout.runs]
    whole = np.repeat(short, repeats)
    ends = np.cumsum([sum(image.layout.runs) for image in images])
    tiles = [
        Tile(image, number, slots)
        for image, own in zip(images, np.split(np.flatnonzero(whole == slot_id), ends[:-1]), strict=True)
        for number, slots in enumerate(np.split(own, image.layout.tiles))
    ]
    return whole.tolist(), tiles
