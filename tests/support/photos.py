"""Test images, and the message parts that carry them in a request."""

import base64
import io
from importlib.resources import files

import numpy as np
from PIL import Image


def photo(name, size=None):
    """A scikit-image sample: chelsea.png, coffee.png, rocket.jpg, astronaut.png or page.png."""
    with Image.open(files("skimage") / "data" / name) as image:
        image = image.convert("RGB")
    return image.resize(size) if size else image


def noise(seed, size=(64, 48)):
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def encoded(image, kind="PNG", **options):
    """The bytes of an image file in Pillow's format `kind`."""
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else encoded(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(image, **fields):
    return {"type": "image_url", "image_url": {"url": data_url(image), **fields}}


def ask(question, *images):
    """The messages of one user turn: the images, then the question."""
    content = [*map(image_part, images), {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]
