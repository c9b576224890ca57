"""Whatever the file, the model gets the pixels that it would from a clean PNG."""

import io
import struct
import zlib
from itertools import product

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from support.photos import encoded, noise, packed_tiff, photo, png_chunk, tiff, with_chunk
from vergence.frontend.errors import InvalidImage

pillow_heif.register_heif_opener()

CAT = photo("chelsea.png", (48, 48))
GREY = CAT.convert("L")
LEVELS = np.resize(np.arange(256), (48, 48))
RAMP = Image.fromarray(LEVELS.astype(np.uint8))
LOSSY = {"JPEG": 4, "WEBP": 4, "AVIF": 4, "HEIF": 4, "GIF": 4}


async def assert_decodes_to(loader, source, expected, tolerance=0):
    seen, clean = await loader.load(source, encoded(expected.convert("RGB")))
    assert np.abs(seen.pixels.astype(int) - clean.pixels).mean() <= tolerance


async def test_a_clean_png_arrives_untouched(loader):
    (item,) = await loader.load(encoded(CAT))
    assert np.array_equal(item.pixels, np.asarray(CAT)[None])


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP", "PPM"])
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
    ("bits", "photometric", "byteorder"),
    [*product([1, 2, 4], ["minisblack", "miniswhite"], "<>"), (12, "minisblack", "<")],
)
async def test_packed_grey_is_scaled_by_its_depth(loader, bits, photometric, byteorder):
    top = 2**bits - 1
    samples = np.round(LEVELS / 255 * top)
    file = packed_tiff(samples, bits, photometric=photometric, byteorder=byteorder)
    shown = samples if photometric == "minisblack" else top - samples
    await assert_decodes_to(loader, file, Image.fromarray((shown * 255 / top).round().astype("u1")))


def grey_tiff(dtype, **options):
    """RAMP, over the whole range of a sample format."""
    kind = np.dtype(dtype)
    low, high = (0, 1) if kind.kind == "f" else (np.iinfo(kind).min, np.iinfo(kind).max)
    samples = (low + LEVELS * (high - low) / 255).astype(kind)
    return tiff(samples, byteorder=dtype[0], **options)


@pytest.mark.parametrize(
    ("dtype", "compression"),
    [
        *product(["<u2", ">u2", "<u4", "<i1", "<i2", "<i4", "<f4"], [None, "zlib"]),
        *product([">i2", ">i4", ">f4"], [None]),
    ],
)
async def test_each_sample_format_runs_from_black_to_white(loader, dtype, compression):
    await assert_decodes_to(loader, grey_tiff(dtype, compression=compression), RAMP)


@pytest.mark.parametrize("dtype", ["<u2", "<f4", ">f4"])
async def test_deep_grey_may_run_from_white_to_black(loader, dtype):
    file = grey_tiff(dtype, photometric="miniswhite")
    await assert_decodes_to(loader, file, ImageOps.invert(RAMP))


async def test_a_tiff_may_give_zero_as_its_planar_configuration(loader):
    file, entry = encoded(CAT, "TIFF"), struct.pack("<HHI", 284, 3, 1)
    assert entry + b"\1" in file
    await assert_decodes_to(loader, file.replace(entry + b"\1", entry + b"\0", 1), CAT)


async def test_16_bit_colour_planes_are_read(loader):
    planes = np.asarray(CAT, "u2").transpose(2, 0, 1) * 257
    await assert_decodes_to(loader, tiff(planes, photometric="rgb", planarconfig="separate"), CAT)


async def test_an_uncompressed_tiff_need_not_give_its_strips_lengths(loader):
    file = tiff(np.asarray(CAT), photometric="rgb", rowsperstrip=8, byteorder="<")
    strip_byte_counts, unknown_tag = struct.pack("<H", 279), struct.pack("<H", 65000)
    await assert_decodes_to(loader, file.replace(strip_byte_counts, unknown_tag, 1), CAT)


async def test_premultiplied_alpha_is_applied_once(loader):
    half = np.dstack([np.asarray(CAT) // 2, np.full(CAT.size, 128, "u1")])
    file = tiff(half, photometric="rgb", extrasamples=["assocalpha"])
    await assert_decodes_to(loader, file, Image.fromarray(half[..., :3] + 127), 1)


@pytest.mark.parametrize(("top", "brightest"), [(1023, 1023), (65535, 65535), (65535, 100)])
async def test_a_pgm_is_scaled_by_its_maxval(loader, top, brightest):
    samples = (LEVELS * brightest / 255).round()
    file = b"P5 48 48 %d\n" % top + samples.astype(">u2").tobytes()
    await assert_decodes_to(
        loader, file, Image.fromarray((samples * 255 / top).round().astype("u1"))
    )


async def test_a_10_bit_heic_is_scaled(loader):
    file = io.BytesIO()
    deep = (np.asarray(CAT, "<u2") * 257).tobytes()
    pillow_heif.from_bytes("RGB;16", CAT.size, deep).save(file, quality=95)
    await assert_decodes_to(loader, file.getvalue(), CAT, 4)


@pytest.mark.parametrize(
    ("bits", "colour_type", "pixels", "colour"),
    [
        (2, 0, b"\x55", b"\0\1"),
        (4, 0, b"\x33", b"\0\3"),
        (16, 2, b"\x12\x34" * 3, b"\x12\x34" * 3),
    ],
)
async def test_a_transparent_colour_is_white_at_any_depth(
    loader, bits, colour_type, pixels, colour
):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 1, 1, bits, colour_type, 0, 0, 0),
        b"tRNS": colour,
        b"IDAT": zlib.compress(b"\0" + pixels),
        b"IEND": b"",
    }
    file = b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks.items())
    await assert_decodes_to(loader, file, Image.new("RGB", CAT.size, "white"))


@pytest.mark.parametrize("mode", ["LAB", "YCbCr"])
async def test_luma_and_chroma_are_converted(loader, mode):
    await assert_decodes_to(loader, encoded(CAT.convert(mode), "TIFF"), CAT, 1.5)


async def test_a_colour_profile_is_not_applied(loader):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    await assert_decodes_to(loader, encoded(CAT, icc_profile=swapped), CAT)


ODD_CHUNKS = {
    "a bad checksum": png_chunk(b"tEXt", b"Title\0cat")[:-4] + bytes(4),
    "huge text": png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(4 << 20))),
}


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
@pytest.mark.parametrize("fault", ODD_CHUNKS)
async def test_a_pngs_odd_metadata_is_passed_over(loader, fault, before):
    await assert_decodes_to(loader, with_chunk(encoded(CAT), ODD_CHUNKS[fault], before), CAT)


@pytest.mark.parametrize(("kind", "marker_bytes"), [("PNG", 12), ("GIF", 1)])
async def test_only_the_end_marker_may_be_missing(loader, kind, marker_bytes):
    for seed in range(4):
        file = encoded(noise(seed), kind)
        await assert_decodes_to(loader, file[:-marker_bytes], Image.open(io.BytesIO(file)))
        with pytest.raises(InvalidImage, match="cut off"):
            await loader.load(file[: -marker_bytes - 12])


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
    "unknown format": bytes(range(200, 256)),
    "unsupported variant": packed_tiff(LEVELS, 10),
    "variant of its format": tiff(np.asarray(CAT, "f4"), photometric="rgb"),
    "big-endian signed or float": grey_tiff(">f4", compression="zlib"),
    "separate alpha plane": tiff(
        np.zeros((2, 8, 8), "u1"), planarconfig="separate", extrasamples=["unassalpha"]
    ),
    "Unsupported BMP compression": encoded(CAT, "BMP")[:30] + b"\4" + encoded(CAT, "BMP")[31:],
    "too many pixels": b"GIF89a\xff\xff\xff\xff" + encoded(CAT, "GIF")[10:],
    "limits are 256 megapixels": png_claiming(100_000, 100_000),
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
