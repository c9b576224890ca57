"""Converts any Pillow image to 8-bit RGB, rotated by its EXIF tag and composited on white."""

import numpy as np
from PIL import ExifTags, Image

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


def check_size(width: int, height: int) -> None:
    if min(width, height) < 1:
        raise InvalidImage(f"The image is empty: {width}x{height} pixels.")
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise InvalidImage(
            f"The image has {width}x{height} pixels, and the limits are "
            f"{MAX_IMAGE_PIXELS // 10**6} megapixels and {MAX_IMAGE_SIDE} a side. Scale it down."
        )


def orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata is no reason to refuse the image
        return 1


def upright_rgb(image: Image.Image) -> Image.Image:
    image.load()  # first, because loading rotates a TIFF and clears its tag
    transpose = EXIF_TRANSPOSES.get(orientation(image))
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        colours = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(colours, mask=colours)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image if transpose is None else image.transpose(transpose)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16- and 32-bit greyscale, which Pillow's own conversion would clip."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = (values >> 8).astype(np.uint8)
    else:  # 32-bit samples declare no range: take the smallest usual one that holds them
        finite = values[np.isfinite(values)]
        low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
        usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        high = next((top for top in usual if high <= top), high)
        scale = 255 / (high - low)
        scaled = np.nan_to_num(values.astype(np.float32) * scale - low * scale)
        grey = scaled.clip(0, 255).round().astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
