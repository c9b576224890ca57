"""Converts any Pillow image to 8-bit RGB, rotated by its EXIF tag and composited on white."""

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from ..errors import InvalidImage
from .limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE

EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SWAPS_AXES = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
UNSIGNED, SIGNED = 1, 2  # a TIFF's sample format
WHITE_IS_ZERO = 0  # its photometric interpretation
SIZE_LIMITS = (
    f"The limits are {MAX_IMAGE_PIXELS // 10**6} megapixels and {MAX_IMAGE_SIDE} a side. "
    "Scale it down."
)


def check_size(width: int, height: int) -> None:
    if min(width, height) < 1:
        raise InvalidImage(f"The image is empty: {width}x{height} pixels.")
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise InvalidImage(f"The image has {width}x{height} pixels. {SIZE_LIMITS}")


def orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(Tag.Orientation, 1))
    except Exception:  # damaged metadata is no reason to refuse the image
        return 1


def upright_rgb(image: Image.Image) -> Image.Image:
    image.load()  # first, because loading rotates a TIFF and clears its tag
    transpose = EXIF_TRANSPOSES.get(orientation(image))
    if image.mode == "F" or image.mode.startswith("I") or _sample_format(image) == SIGNED:
        image = _to_8_bits(image)
    if image.has_transparency_data:
        colours = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(colours, mask=colours)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image if transpose is None else image.transpose(transpose)


def _sample_format(image: Image.Image) -> int:
    return getattr(image, "tag_v2", {}).get(Tag.SampleFormat, (UNSIGNED,))[0]


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales greyscale of more than 8 bits, which Pillow's own conversion would clip."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    bits = tags.get(Tag.BitsPerSample, (None,))[0]
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        grey = (values >> ((bits or 16) - 8)).astype(np.uint8)
    else:
        if bits == 32 and _sample_format(image) == UNSIGNED:
            values = values.view(np.uint32)  # Pillow's 32-bit integers are all signed
        elif bits == 8:
            values = values.view(np.int8)  # and its bytes unsigned
        low, high = _shown_range(values, bits or 32)
        scale = 255 / (high - low)
        scaled = np.nan_to_num(values.astype(np.float32) * scale - low * scale)
        grey = scaled.clip(0, 255).round().astype(np.uint8)
    if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        grey = ~grey
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)


def _shown_range(values: np.ndarray, bits: int) -> tuple[float, float]:
    """Signed, 32-bit and float samples seldom fill their type. Takes the smallest usual range."""
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    if values.dtype.kind == "f":
        usual = (1, 255, 65535)
    else:
        usual = () if low else (min(top, 2 ** (bits - 1) - 1) for top in (255, 65535))
    return low, next((top for top in usual if high <= top), high)
