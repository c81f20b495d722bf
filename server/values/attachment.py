"""An image, recording or file in a message, as the client sent it."""

import hashlib
import re
from dataclasses import dataclass

MARK = re.compile("\ufffc[0-9a-f]{32}\ufffc")


@dataclass(frozen=True, slots=True)
class ImageLimits:
    """docs/vision.md states them."""

    image_bytes: int = 32 * 2**20
    image_pixels: int = 80_000_000
    images: int = 256  # In one prompt.


IMAGE_LIMITS = ImageLimits()


class ImageError(Exception):
    """An image cannot be read. The message completes a sentence such as "The image was left out: ..."."""


@dataclass(frozen=True, slots=True)
class Attachment:
    mark: str  # Stands for it in its message's text. Equal only for equal attachments.
    kind: str  # As a note calls it, such as "image" or "audio clip".
    name: str = ""
    source: str = ""  # Of an image: a URL, usually a data: URL, or bare base64.
    low_detail: bool = False

    @classmethod
    def of(cls, kind: str, name: str = "", source: str = "", low_detail: bool = False) -> "Attachment":
        content = hashlib.sha256(repr((kind, name, low_detail)).encode())
        content.update(source.encode())
        return cls(f"\ufffc{content.hexdigest()[:32]}\ufffc", kind, name, source, low_detail)

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name!r}" if self.name else self.kind

    def note(self, reason: str) -> str:
        return f"[The {self.title} was left out here: {reason}.]"
