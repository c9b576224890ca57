"""Pillow's resize, bit for bit, split across threads to shorten a single photo's TTFT.

It costs more CPU time in all than one call would, and relies on two things that Pillow does:
- It resizes in two passes, the width and then the height, and rounds to 8 bits in between. So the
  rows of the first pass are independent of each other, as are the columns of the second.
- It releases the GIL during a pass.

Pillow does not promise the order of its passes. A test compares the pixels with `Image.resize`.
"""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from ...engine.sizing.host import usable_cores

MAX_THREADS = 8
MIN_SIDE = 128  # smaller images are not worth dispatching to threads


def resize(image: Image.Image, size: tuple[int, int], resample: int) -> Image.Image:
    if size == image.size:
        return image
    small = min(*size, *image.size) < MIN_SIDE
    # Where the height shrinks much more than the width, Pillow may resize the height first.
    height_first = image.height - size[1] > 1.5 * max(image.width - size[0], 0)
    if small or height_first or _threads() == 1:
        return image.resize(size, resample)
    if size[0] != image.width:
        image = _resample(image, 0, size[0], resample)
    if size[1] != image.height:
        image = _resample(image, 1, size[1], resample)
    return image


def _resample(image: Image.Image, axis: int, length: int, resample: int) -> Image.Image:
    """One pass: resizes the width (axis 0) or the height (axis 1), a strip for each thread."""

    def point(along: int, across: int) -> tuple[int, int]:
        return (across, along) if axis else (along, across)

    def resample_strip(bounds: tuple[int, int]) -> None:
        start, stop = bounds
        strip = image.crop((*point(0, start), *point(image.size[axis], stop)))
        result.paste(strip.resize(point(length, stop - start), resample), point(0, start))

    breadth = image.size[1 - axis]
    result = Image.new(image.mode, point(length, breadth), None)
    edges = [breadth * strip // _threads() for strip in range(_threads() + 1)]
    list(_executor().map(resample_strip, itertools.pairwise(edges)))
    return result


@functools.cache
def _threads() -> int:
    return min(usable_cores(), MAX_THREADS)


@functools.cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_threads())
