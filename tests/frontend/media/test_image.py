"""Whatever the file, the model gets the pixels that it would from a clean PNG."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from support.photos import encoded, noise, photo
from vergence.frontend.errors import InvalidImage

pillow_heif.register_heif_opener()

CAT = photo("chelsea.png", (48, 48))
GREY = CAT.convert("L")
LOSSY = {"JPEG": 4, "WEBP": 4, "AVIF": 4, "HEIF": 4, "GIF": 4}


async def assert_decodes_to(loader, source, expected, tolerance=0):
    seen, clean = await loader.load(source, encoded(expected.convert("RGB")))
    assert np.abs(seen.pixels.astype(int) - clean.pixels).mean() <= tolerance


async def test_a_clean_png_arrives_untouched(loader):
    (item,) = await loader.load(encoded(CAT))
    assert np.array_equal(item.pixels, np.asarray(CAT)[None])


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP"])
async def test_every_format_is_detected_from_its_content(loader, kind):
    options = {"quality": 95} if kind in LOSSY else {}
    await assert_decodes_to(loader, encoded(CAT, kind, **options), CAT, LOSSY.get(kind, 0))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF", None])
@pytest.mark.parametrize("orientation", range(1, 9))
async def test_photos_are_rotated_by_their_exif_tag(loader, kind, orientation):
    stored = photo("chelsea.png", (96, 64))
    stored.getexif()[0x0112] = orientation
    stored.info["exif"] = exif = stored.getexif().tobytes()
    options = {"quality": 95} if kind in LOSSY else {}
    source = encoded(stored, kind, exif=exif, **options) if kind else stored
    await assert_decodes_to(loader, source, ImageOps.exif_transpose(stored), LOSSY.get(kind, 0))


async def test_damaged_metadata_is_ignored(loader):
    await assert_decodes_to(loader, encoded(CAT, exif=b"Exif\0\0rubbish"), CAT)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
async def test_transparency_is_composited_on_white(loader, mode):
    image = CAT.convert(mode)
    image.putalpha(noise(0, CAT.size).convert("L"))
    expected = Image.alpha_composite(Image.new("RGBA", CAT.size, "white"), image.convert("RGBA"))
    await assert_decodes_to(loader, encoded(image), expected)
    await assert_decodes_to(loader, image, expected)


@pytest.mark.parametrize(("mode", "kind"), [("P", "GIF"), ("P", "PNG"), ("I;16", "PNG")])
async def test_a_transparent_colour_is_white(loader, mode, kind):
    file = encoded(Image.new(mode, CAT.size, 0), kind, transparency=0)
    await assert_decodes_to(loader, file, Image.new("RGB", CAT.size, "white"))


@pytest.mark.parametrize(
    ("dtype", "scale", "kind"),
    [
        ("<u2", 257, "PNG"),
        (">u2", 257, "TIFF"),
        ("i4", 257, "TIFF"),
        ("f4", 1 / 255, "TIFF"),
        ("f4", 1, "TIFF"),
    ],
)
async def test_16_and_32_bit_grey_is_scaled_not_clipped(loader, dtype, scale, kind):
    deep = Image.fromarray((np.asarray(GREY, float) * scale).astype(dtype))
    await assert_decodes_to(loader, encoded(deep, kind), GREY)


@pytest.mark.parametrize(
    ("mode", "kind"), [("CMYK", "TIFF"), ("L", "PNG"), ("P", "PNG"), ("1", "BMP")]
)
async def test_other_colour_models_are_converted(loader, mode, kind):
    await assert_decodes_to(loader, encoded(CAT.convert(mode), kind), CAT.convert(mode))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "MPO"])
async def test_an_animation_gives_its_first_frame(loader, kind):
    file = encoded(CAT, kind, save_all=True, append_images=[noise(0, CAT.size)], quality=95)
    await assert_decodes_to(loader, file, CAT, 4)


@pytest.mark.parametrize("size", [(1, 1), (2000, 5), (5, 2000)])
async def test_extreme_sizes_are_accepted(loader, size):
    await assert_decodes_to(
        loader, encoded(Image.new("RGB", size, "red")), Image.new("RGB", CAT.size, "red")
    )


def png_claiming(width, height):
    file = io.BytesIO(encoded(CAT))
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    file.seek(12)
    file.write(header + struct.pack(">I", zlib.crc32(header)))
    return file.getvalue()


REFUSED = {
    "empty": b"",
    "HTML": b"<!DOCTYPE html><html><svg/></html>",
    "SVG": b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "PDF": encoded(CAT, "PDF"),
    "unknown format": bytes(range(200, 256)),
    "3 pages": encoded(CAT, "TIFF", save_all=True, append_images=[CAT, CAT]),
    "100000x100000 pixels": png_claiming(100_000, 100_000),
    "200000000x1 pixels": png_claiming(200_000_000, 1),
    "limit is 64 MiB": bytes((64 << 20) + 1),
}


@pytest.mark.parametrize("words", REFUSED)
async def test_a_refusal_names_the_part_and_what_it_is(loader, words):
    with pytest.raises(InvalidImage, match=words) as refusal:
        await loader.load(encoded(CAT), REFUSED[words])
    assert refusal.value.param == "images[1]"


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP"])
async def test_a_truncated_file_is_refused(loader, kind):
    file = encoded(noise(0, (128, 128)), kind)
    for length in (20, len(file) // 2, len(file) - 200):
        with pytest.raises(InvalidImage, match="cut off"):
            await loader.load(file[:length])


async def test_bytes_after_the_image_do_no_harm(loader):
    await assert_decodes_to(loader, encoded(CAT, "JPEG", quality=95) + b"video \xff\xda", CAT, 4)
