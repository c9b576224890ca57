"""Photos and screenshots, varied so that no cache has seen them."""

import io
import random
from functools import lru_cache
from importlib.resources import files

import numpy as np
import pybase64
from PIL import Image, ImageDraw, ImageFont

from ..frontend.media.rgb import upright_rgb
from .client import Json
from .extra import require_photos

NAMES = ["chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png"]
SCREEN_WORDS = "open save close file edit view search result table row total draft sent inbox page"
# Well inside the first tile, even after resizing, so a change here defeats the prefix cache.
NOTICE_BOX = (24, 24, 200, 88)
SPECK_SPACING = 32
LOSSLESS_FORMATS = ("PNG", "GIF", "BMP")

Size = tuple[int, int]


def read_photo(name: str) -> Image.Image:
    """Reads one of scikit-image's sample photos."""
    require_photos()
    with (files("skimage") / "data" / name).open("rb") as file, Image.open(file) as image:
        return image.convert("RGB")


@lru_cache(maxsize=2)
def new_photo(seed: int, size: Size) -> bytes:
    """A JPEG with seeded noise, so that two seeds share no tile."""
    pixels = _photo(NAMES[seed % len(NAMES)], size)
    noise = np.random.default_rng(seed).integers(-4, 5, pixels.shape, np.int16)
    return _encoded(Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)), "JPEG")


def screenshot(seed: int, size: Size, unread: int = 0) -> bytes:
    """A PNG full of seeded random text. `unread` changes only a notice in the top left corner."""
    image = _page(seed, size).copy()
    draw = ImageDraw.Draw(image)
    draw.rectangle(NOTICE_BOX, "firebrick" if unread else "steelblue")
    corner = (NOTICE_BOX[0] + 12, NOTICE_BOX[1] + 20)
    draw.text(corner, f"{unread} unread", "white", ImageFont.load_default(20))
    return _encoded(image, "PNG")


def speckled(data: bytes, seed: int) -> bytes:
    """The image with a faint speck in every small square, so that each of its tiles is new."""
    with Image.open(io.BytesIO(data)) as image:
        kind = "PNG" if image.format in LOSSLESS_FORMATS else "JPEG"
        pixels = np.array(upright_rgb(image))
    specks = pixels[::SPECK_SPACING, ::SPECK_SPACING]
    specks ^= np.random.default_rng(seed).integers(0, 64, specks.shape, np.uint8)
    return _encoded(Image.fromarray(pixels), kind)


def user_turn(*parts: str | bytes, **image_fields: str) -> list[Json]:
    """The messages of one turn, from texts and encoded images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part), **image_fields}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def data_url(data: bytes) -> str:
    try:
        with Image.open(io.BytesIO(data)) as image:
            kind = image.get_format_mimetype()
    except OSError:
        kind = "image/jpeg"  # the soak sends broken files on purpose
    return f"data:{kind};base64,{pybase64.b64encode_as_string(data)}"


@lru_cache(maxsize=len(NAMES))
def _photo(name: str, size: Size) -> np.ndarray:
    return np.asarray(read_photo(name).resize(size), np.int16)


@lru_cache(maxsize=1)
def _page(seed: int, size: Size) -> Image.Image:
    rng, font = random.Random(seed), ImageFont.load_default(16)
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    for top in range(4, size[1], 24):
        draw.text((8, top), " ".join(rng.choices(SCREEN_WORDS.split(), k=40)), "black", font)
    return image


def _encoded(image: Image.Image, kind: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=90, compress_level=1)
    return buffer.getvalue()
