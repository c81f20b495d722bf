"""Prepares images for a model, on the threads that build prompts. One that comes again costs a lookup."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from mlx_fill.configs.lru import Lru, digest
from mlx_fill.server.engine.vision.family import Family
from mlx_fill.server.values.attachment import Attachment, ImageError
from mlx_fill.server.values.input import Image, Layout, Pixels

_KNOWN_IMAGES = 16_384
_WAITING_PIXEL_BYTES = 256 * 2**20  # Kept from an image's arrival until the tower takes it.
_DECODED_AT_ONCE = 2  # A small file can decode to hundreds of megabytes.
_PREPARATION = 1  # Counts up when pictures are prepared differently, so that stored caches no longer match.


@dataclass(frozen=True, slots=True, eq=False)
class ReadImage(Image):
    reader: "Reader"  # The engine tells it if the tower cannot be loaded.


class Reader:
    def __init__(self, family: Family) -> None:
        self._family = family
        self.markup, self.slot_token = family.markup, family.slot_token
        self.blind = False
        self._known: Lru[Layout | str] = Lru(_KNOWN_IMAGES)  # A string says why the image cannot be read.
        self._pixels: Lru[Sequence[Pixels]] = Lru(_WAITING_PIXEL_BYTES, _bytes_of, _KNOWN_IMAGES)
        self._decoding = threading.Semaphore(_DECODED_AT_ONCE)

    def read(self, attachment: Attachment) -> Image:
        """Raises `ImageError`."""
        # A stored conversation may have lost an image's data, though not its mark.
        known = self._known.fetch(
            (attachment.mark, bool(attachment.source)), lambda: self._first_look(attachment)
        )
        if isinstance(known, str):
            raise ImageError(known)
        key = digest(attachment.mark, self._settings)[:16]
        return ReadImage(key, known, partial(self._take_pixels, attachment), self)

    @cached_property
    def _settings(self) -> str:
        return digest(self._family.processor.to_json_string(), _PREPARATION).hex()

    def _first_look(self, attachment: Attachment) -> Layout | str:
        try:
            with self._decoding:
                layout, pixels = self._prepare(attachment)
        except ImageError as error:
            return str(error)
        self._pixels.put(attachment.mark, pixels)
        return layout

    def _take_pixels(self, attachment: Attachment, number: int) -> Pixels:
        tiles = self._pixels.get(attachment.mark) or self._prepare(attachment)[1]
        self._pixels.put(attachment.mark, tiles if number + 1 < len(tiles) else ())
        return tiles[number]

    def _prepare(self, attachment: Attachment) -> tuple[Layout, Sequence[Pixels]]:
        from mlx_fill.server.engine.vision.decoding import decode  # Pillow is part of the extra.

        picture = decode(attachment.source)
        try:
            return self._family.prepare(picture, attachment.low_detail)
        except Exception as error:  # Its settings come with the model, and may be anything.
            raise ImageError(f"the model's image processor failed ({error})") from error


def _bytes_of(tiles: Sequence[Pixels]) -> int:
    return sum(array.nbytes for pixels in tiles for array in pixels.values())
