"""From an image as a client sends it to an upright picture in RGB, within the limits."""

import base64
import io
import math
import re
from contextlib import suppress
from urllib.parse import unquote

from PIL import Image, ImageOps, UnidentifiedImageError

from mlx_fill.server.values.attachment import IMAGE_LIMITS, ImageError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_URL = re.compile(r"\s*(data:[^,]{0,200},)|\s*[\w+.-]{1,20}:|[^\n]{1,1000}\.\w{3,4}\Z", re.IGNORECASE)
# No processor keeps more. Beyond these, a picture is first reduced by a whole factor, which is quick.
_USEFUL_PIXELS, _USEFUL_SIDE = 4096 * 2048, 16_384
_MOST_ASPECT = 100  # Processors fail on thinner strips.
_MOST_WIDENING, _CHEAP_PIXELS = 4, 512 * 512
_LIGHT = 200  # Of 255.
_TOO_MANY_PIXELS = f"over the limit 'image_pixels' of {IMAGE_LIMITS.image_pixels}"


def decode(source: str) -> Image.Image:
    """Of an animation, the first frame. Raises `ImageError`."""
    data = _file_bytes(source)
    try:
        picture: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        width, height = picture.size
        if width * height > IMAGE_LIMITS.image_pixels:
            raise ImageError(f"its {width} by {height} pixels are {_TOO_MANY_PIXELS}")
        factor = _reduction(picture)
        picture.draft(None, (width // factor or 1, height // factor or 1))  # A JPEG can be decoded smaller.
        picture.load()
        with suppress(Exception):  # The turn is made before the EXIF is written back, which may fail.
            ImageOps.exif_transpose(picture, in_place=True)
        picture = _in_rgb(picture)
        return _widened(picture.reduce(_reduction(picture)))
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError("it is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise ImageError(f"it is {_TOO_MANY_PIXELS}") from None
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        raise ImageError(f"the file is damaged ({error})") from error


def _file_bytes(source: str) -> bytes:
    head = _URL.match(source)
    if not source or (head and not head[1]):
        found = "only a URL or path, and this server fetches none" if source else "no data"
        raise ImageError(f"it has {found}; send the file itself, in base64")
    text = source[head.end() :] if head else source
    try:
        # The decoder skips line breaks, and padding that is not needed.
        data = base64.b64decode(unquote(text) + "==", altchars=b"-_")
    except ValueError:
        raise ImageError("its data is not base64") from None
    if len(data) > (most := IMAGE_LIMITS.image_bytes):
        raise ImageError(f"its {len(data)} bytes are over the limit 'image_bytes' of {most}")
    return data


def _reduction(picture: Image.Image) -> int:
    pixels, length = picture.width * picture.height, max(picture.size)
    by_area = math.isqrt(pixels // _USEFUL_PIXELS)
    # A mere line would be widened into a huge picture that is nearly all margin.
    by_margin = math.isqrt(length**2 // _MOST_ASPECT // max(_MOST_WIDENING * pixels, _CHEAP_PIXELS))
    return max(by_area, by_margin, math.ceil(length / _USEFUL_SIDE))


def _in_rgb(picture: Image.Image) -> Image.Image:
    """What is transparent becomes white, or black where all that shows is light, such as white writing."""
    if picture.mode.startswith("I"):  # Converting 16-bit grey would clip it, and not scale it.
        picture = picture.point(lambda grey: grey / 257).convert("L")
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    picture = picture.convert("RGBA")
    alpha = picture.getchannel("A")
    is_light = not any(picture.convert("L").histogram(alpha)[:_LIGHT])
    ground = Image.new("RGB", picture.size, "black" if is_light else "white")
    ground.paste(picture, mask=alpha)
    return ground


def _widened(picture: Image.Image) -> Image.Image:
    least = math.ceil(max(picture.size) / _MOST_ASPECT)
    margins = (0, 0, max(least - picture.width, 0), max(least - picture.height, 0))
    return ImageOps.expand(picture, margins, "white") if any(margins) else picture
