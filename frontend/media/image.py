"""Decodes image files, whose format is sniffed. Native code, so only media processes call it."""

import io
import re

from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from ..errors import InvalidImage
from .plugins import Jpeg, Png, Tiff
from .rgb import SWAPS_AXES, check_size, orientation, upright_rgb

JPEG_START, JPEG_READ_AHEAD = b"\xff\xd8", 16
PLUGINS = {JPEG_START: Jpeg, b"\x89PNG": Png, tuple(TiffImagePlugin.PREFIXES): Tiff}
FORMATS = ["WEBP", "GIF", "BMP", "AVIF", "HEIF", "PPM"]  # for these, Pillow picks the plug-in
PNG_METADATA = (b"eXIf", b"exif\0", b"adobe.xmp")
IMAGE_SIGNATURE = (
    rb"(?s)\xff\xd8|\x89PNG|GIF8|BM|II[*+]\0|MM\0[*+]|RIFF....WEBP|....ftyp(avi|hei|mif)"
)
SIGNATURES = {
    rb"\Z": "empty",
    rb"%PDF": "a PDF document",
    rb"(?is).{0,200}<(!doctype html|html|head|body)": "an HTML page",
    rb"(?is).*<svg": "an SVG drawing",
    rb"\s*<\?xml": "an XML document",
    rb"\s*[{\[]": "JSON",
    rb"PK\x03\x04": "a ZIP archive",
    IMAGE_SIGNATURE: "an image that is cut off, damaged or in an unsupported variant of its format",
    rb"(?s)....ftyp|\x1aE\xdf\xa3": "a video",
    rb"[\s -~]+\Z": "text",
}


def read_size(data: bytes) -> tuple[int, int]:
    """Width and height after EXIF rotation. It decodes pixels only if the file seems truncated."""
    with open_image(data) as image:
        width, height = image.size
        if _swaps_axes(image, data):
            width, height = height, width
        if _seems_truncated(image, data):
            _load(data, draft=True)
    return width, height


def read_pixels(data: bytes) -> Image.Image:
    return upright_rgb(_load(data))


def describe_file(data: bytes, signatures: dict[bytes, str]) -> str:
    """Guesses what an unreadable file is, for the error message."""
    kinds = (kind for pattern, kind in signatures.items() if re.match(pattern, data[:1024]))
    return next(kinds, "in an unknown format")


def open_image(data: bytes) -> Image.Image:
    plugin = next((kind for start, kind in PLUGINS.items() if data.startswith(start)), None)
    try:
        file = io.BytesIO(data)
        image = plugin(file) if plugin else Image.open(file, formats=FORMATS)
    except (SyntaxError, UnidentifiedImageError):
        raise InvalidImage(
            f"The file ({len(data)} bytes) is {describe_file(data, SIGNATURES)}. "
            "Send a whole JPEG, PNG, WebP, AVIF, HEIC, GIF, TIFF or BMP image."
        ) from None
    except OSError as error:
        if not str(error).startswith("Unsupported"):  # as Pillow says of some whole BMP files
            raise
        raise InvalidImage(f"{error}. Convert the image to PNG.") from None
    check_size(*image.size)
    if image.format == "TIFF" and (pages := getattr(image, "n_frames", 1)) > 1:
        raise InvalidImage(f"The TIFF has {pages} pages. Send each page as an image of its own.")
    return image


def _load(data: bytes, draft: bool = False) -> Image.Image:
    def decode(padding: bytes) -> Image.Image:
        image = open_image(data + padding)
        if draft:
            image.draft(None, (1, 1))
        image.load()
        return image

    try:
        return decode(b"")
    except OSError:
        if not data.startswith(JPEG_START):
            raise
        # libjpeg reads ahead, so it fails if only the end marker is missing. The pixels are all
        # there if they do not depend on what it finds instead.
        image, other = (decode(byte * JPEG_READ_AHEAD) for byte in (b"\x00", b"\xaa"))
        if image.tobytes() != other.tobytes():
            raise
        return image


def _swaps_axes(image: Image.Image, data: bytes) -> bool:
    if image.format == "TIFF":  # Pillow reports its size after rotation
        return False
    # To look for a PNG's metadata, Pillow decodes all of it.
    if image.format == "PNG" and not any(mark in data for mark in PNG_METADATA):
        return False
    return orientation(image) in SWAPS_AXES


def _seems_truncated(image: Image.Image, data: bytes) -> bool:
    match image.format:
        case "JPEG":  # no end marker follows the last scan
            return data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda")
        case "PNG":
            return data.rfind(b"IEND") < 0
        case "GIF":
            return not data.endswith(b"\0;")
        case "BMP":
            return len(data) < int.from_bytes(data[2:6], "little")
    return False
