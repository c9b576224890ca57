"""Reads the pages of a TIFF, such as a scan or a fax."""

from typing import Any, BinaryIO

from PIL import Image, ImageSequence
from PIL.ExifTags import Base as Tag

from ..families import Size
from .image import open_file, open_frame
from .pages import Page
from .rgb import SWAPS_AXES, check_size, orientation, upright_rgb

THUMBNAIL_OR_MASK = 0b101  # bits of NewSubfileType
MAX_PIXEL_ASPECT = 4  # more is a mistake in the file's tags


class Tiff:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        frames: Any = ImageSequence.Iterator(open_file(file))
        kinds = [frame.tag_v2.get(Tag.NewSubfileType, 0) for frame in frames]
        self._indexes = [i for i, kind in enumerate(kinds) if not kind & THUMBNAIL_OR_MASK] or [0]

    def __len__(self) -> int:
        return len(self._indexes)

    def page(self, number: int) -> Page:
        index = self._indexes[number - 1]
        size = _with_square_pixels(open_frame(self._file, index))
        check_size(*size)
        return Page(number, index, size)

    def render(self, page: Page) -> Image.Image:
        image = upright_rgb(open_frame(self._file, page.index))
        return image if image.size == page.size else image.resize(page.size)

    def text_layer(self, page: Page) -> str:
        return ""

    def close(self) -> None:
        pass


def _with_square_pixels(image: Image.Image) -> Size:
    """A fax has 204 by 98 dots an inch, and would look squashed."""
    tags = getattr(image, "tag_v2", {})
    aspect = float(tags.get(Tag.XResolution) or 1) / float(tags.get(Tag.YResolution) or "nan")
    if orientation(image) in SWAPS_AXES:
        aspect = 1 / aspect
    if 1.5 < aspect < MAX_PIXEL_ASPECT:
        return image.width, round(image.height * aspect)
    if 1.5 < 1 / aspect < MAX_PIXEL_ASPECT:
        return round(image.width / aspect), image.height
    return image.size
