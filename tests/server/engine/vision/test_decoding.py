"""Pictures as phones and screenshot tools save them."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from mlx_fill.server.engine.vision.decoding import decode
from mlx_fill.server.engine.vision.reader import Reader
from mlx_fill.server.models.sight import find_sight
from mlx_fill.server.values.attachment import IMAGE_LIMITS, Attachment, ImageError
from tests.server.engine.vision.cases import CASES, picture
from tests.server.engine.vision.support import as_url, save_case

RED = (200, 30, 30)
PNG = as_url(picture(0))


def near(image, colour, at=(2, 2)):
    return image.mode == "RGB" and np.abs(np.subtract(image.getpixel(at), colour)).max() < 12


def claiming(width, height):
    """A small file whose header says that it is this large."""
    data = base64.b64decode(PNG.partition(",")[2])
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return base64.b64encode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]).decode()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("PNG", "RGB"), ("PNG", "RGBA"), ("JPEG", "RGB"), ("JPEG", "CMYK"), ("WEBP", "RGB"), ("GIF", "RGB")],
)
def test_every_format_keeps_its_colour(kind, mode):
    assert near(decode(as_url(Image.new("RGB", (16, 16), RED).convert(mode), kind)), RED)


@pytest.mark.parametrize(("mode", "value"), [("L", 100), ("LA", (100, 255)), ("I;16", 100 * 257)])
def test_grey_stays_grey(mode, value):
    assert near(decode(as_url(Image.new(mode, (8, 8), value))), (100, 100, 100))


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "MPO"])
def test_animation_gives_its_first_frame(kind):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in (RED, "blue"))
    assert near(decode(as_url(first, kind, save_all=True, append_images=[second])), RED)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_photo_is_turned_upright(kind):
    lying, exif = Image.new("RGB", (64, 32), "white"), Image.Exif()
    lying.paste(RED, (0, 0, 32, 32))
    exif[0x0112] = 6
    upright = decode(as_url(lying, kind, exif=exif))
    assert upright.size == (32, 64)
    assert near(upright, RED, (30, 2))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_writing_on_a_transparent_ground_can_be_read(kind, ink, ground):
    logo = Image.new("RGBA", (32, 32), (ink, ink, ink, 0))
    logo.paste((ink, ink, ink, 255), (16, 16, 32, 32))
    flat = decode(as_url(logo, kind, lossless=True))
    assert near(flat, (ground,) * 3)
    assert near(flat, (ink,) * 3, (24, 24))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_very_large_picture_is_reduced(kind):
    assert decode(as_url(Image.new("L", (8064, 6048), 90), kind)).size == (4032, 3024)


@pytest.mark.parametrize(("size", "decoded"), [((4000, 20), (4000, 40)), ((1, 42_000), (53, 5250))])
def test_a_strip_keeps_its_size_unless_it_would_be_nearly_all_margin(size, decoded):
    assert decode(as_url(picture(0, size))).size == decoded


def test_base64_is_taken_in_its_usual_spellings():
    bare = PNG.partition(",")[2]
    data = base64.b64decode(bare)
    wrapped, url_safe = base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode().rstrip("=")
    for source in (bare, wrapped, url_safe, f"data:image/jpeg;name=a;base64,{bare.replace('+', '%2B')}"):
        assert decode(source).tobytes() == picture(0).tobytes()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (PNG[: len(PNG) // 8 * 4 + 2], "damaged"),
        ("data:image/png;base64,A", "not base64"),
        (as_url(picture(0), "BMP"), "not a PNG"),
        ("https://pictures.example/a.png", "fetches none"),
        ("/home/me/a.png", "fetches none"),
        ("", "no data"),
        (claiming(9000, 9000), "'image_pixels'"),
        (claiming(10_000, 10_000), "'image_pixels'"),
        (claiming(60_000, 60_000), "'image_pixels'"),
    ],
    ids=range(9),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_fault_is_named(source, cause):
    with pytest.raises(ImageError, match=cause):
        decode(source)


def test_too_many_bytes_are_named():
    with pytest.raises(ImageError, match="'image_bytes'"):
        decode("AAAA" * (IMAGE_LIMITS.image_bytes // 3 + 1))


@pytest.mark.parametrize("name", CASES)
def test_every_family_takes_any_shape_and_low_detail_is_never_dearer(name, tmp_path):
    reader = Reader(find_sight(save_case(tmp_path, name), sharded=False))
    for size in ((1, 1), (3, 3), (3, 40), (2000, 1), (1, 2000), (700, 600)):
        source = as_url(picture(0, size))
        usual, low = (reader.read(Attachment.of("image", "", source, low)) for low in (False, True))
        assert 0 < sum(low.layout.runs) <= sum(usual.layout.runs)
        assert low.key != usual.key
    if name in ("qwen3_5", "smolvlm"):
        assert sum(low.layout.runs) < sum(usual.layout.runs) / 4
