"""Decodes image files, whose format is sniffed. Native code, so only media processes call it."""

import io
import re
from typing import BinaryIO

from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from ..errors import InvalidImage
from .rgb import SWAPS_AXES, check_size, orientation, upright_rgb

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM"]
SEPARATE_PLANES, YCBCR = 2, 6  # a TIFF's planar configuration, and a photometric interpretation
PNG_METADATA = (b"eXIf", b"exif\0", b"adobe.xmp")
IMAGE_SIGNATURE = (
    rb"(?s)\xff\xd8|\x89PNG|GIF8|BM|II[*+]\0|MM\0[*+]|RIFF....WEBP|....ftyp(avi|hei|mif)"
)
VIDEO_SIGNATURE = rb"(?s)....ftyp|\x1aE\xdf\xa3"
SIGNATURES = {
    rb"\Z": "empty",
    rb"%PDF": "a PDF document",
    rb"(?is).{0,200}<(!doctype html|html|head|body)": "an HTML page",
    rb"(?is).*<svg": "an SVG drawing",
    rb"\s*<\?xml": "an XML document",
    rb"\s*[{\[]": "JSON",
    rb"PK\x03\x04": "a ZIP archive",
    IMAGE_SIGNATURE: "an image that is cut off, damaged or in an unsupported variant of its format",
    VIDEO_SIGNATURE: "a video",
    rb"[\s -~]+\Z": "text",
}


def read_size(data: bytes) -> tuple[int, int]:
    """Width and height after EXIF rotation. It decodes pixels only if the file seems truncated."""
    with open_image(data) as image:
        width, height = image.size
        if _swaps_axes(image, data):
            width, height = height, width
        if _seems_truncated(image, data):
            image.draft(None, (1, 1))
            image.load()
    return width, height


def read_pixels(data: bytes) -> Image.Image:
    return upright_rgb(open_image(data))


def describe_file(data: bytes, signatures: dict[bytes, str]) -> str:
    """Guesses what an unreadable file is, for the error message."""
    kinds = (kind for pattern, kind in signatures.items() if re.match(pattern, data[:1024]))
    return next(kinds, "damaged or in an unknown format")


def open_image(data: bytes) -> Image.Image:
    return open_frame(io.BytesIO(data), 0)


def open_frame(file: BinaryIO, frame: int) -> Image.Image:
    image = open_file(file, frame)
    check_size(*image.size)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _readable_tiff(image, file)
    if image.format == "PNG" and image.tile and "transparency" in image.info:
        _scale_transparent_colour(image)
    return image


def open_file(file: BinaryIO, frame: int = 0, libtiff: bool = False) -> ImageFile.ImageFile:
    TiffImagePlugin.READ_LIBTIFF = libtiff
    # Until pixels are loaded, this only passes over a PNG's damaged or oversized metadata.
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    try:
        image = Image.open(file, formats=FORMATS)
        if frame:
            image.palette = None  # or Pillow would apply the first frame's to a grey one
            image.seek(frame)
        return image
    except UnidentifiedImageError:
        size, _ = file.seek(0, io.SEEK_END), file.seek(0)
        raise InvalidImage(
            f"The file ({size} bytes) is {describe_file(file.read(1024), SIGNATURES)}. "
            "Send a whole JPEG, PNG, WebP, AVIF, HEIC, GIF, TIFF or BMP image, or a PDF."
        ) from None
    except OSError as error:
        if not str(error).startswith("Unsupported"):  # as Pillow says of some whole BMP files
            raise
        raise InvalidImage(f"{error}. Convert the image to PNG.") from None
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = TiffImagePlugin.READ_LIBTIFF = False


def _readable_tiff(image: TiffImagePlugin.TiffImageFile, file: BinaryIO) -> Image.Image:
    planar = image.tag_v2.get(Tag.PlanarConfiguration) == SEPARATE_PLANES
    # Pillow's own reader, which it uses for uncompressed files, garbles some of these.
    libtiff = planar or image.tag_v2.get(Tag.PhotometricInterpretation) == YCBCR
    if planar and image.mode in ("LA", "La", "PA"):  # Pillow would lose the alpha
        raise InvalidImage("The TIFF's separate alpha plane is not supported. Convert it to PNG.")
    swapped_twice = libtiff or image.info["compression"] != "raw"  # by libtiff, then by Pillow
    if swapped_twice and image.mode in ("I", "F") and image.tag_v2.prefix == b"MM":
        raise InvalidImage(
            "The TIFF's big-endian signed or float samples are not supported. Convert it to PNG."
        )
    return open_file(file, image.tell(), libtiff=True) if libtiff else image


def _scale_transparent_colour(png: ImageFile.ImageFile) -> None:
    """Pillow scales the samples to 8 bits, but not the colour that it compares them with."""
    colour = png.info["transparency"]
    match png.tile[0].args:
        case "L;2":
            png.info["transparency"] = colour * 0x55
        case "L;4":
            png.info["transparency"] = colour * 0x11
        case "RGB;16B":
            png.info["transparency"] = tuple(sample >> 8 for sample in colour)


def _swaps_axes(image: Image.Image, data: bytes) -> bool:
    if image.format == "TIFF":  # Pillow reports its size after rotation
        return False
    # To look for a PNG's metadata, Pillow decodes all of it.
    if image.format == "PNG" and not any(mark in data for mark in PNG_METADATA):
        return False
    return orientation(image) in SWAPS_AXES


def _seems_truncated(image: Image.Image, data: bytes) -> bool:
    match image.format:
        case "JPEG" | "MPO":  # no end marker follows the last scan
            return data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda")
        case "PNG":
            return data.rfind(b"IEND") < 0
        case "GIF":
            return not data.endswith(b"\0;")
        case "BMP":
            return len(data) < int.from_bytes(data[2:6], "little")
    return False
