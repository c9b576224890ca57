"""Test images, and the message parts that carry them in a request."""

import base64
import io
import zlib
from importlib.resources import files

import numpy as np
import tifffile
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


def tiff(samples, **options):
    """A TIFF from tifffile, which writes layouts that Pillow cannot."""
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


def packed_tiff(samples, bits, **options):
    """A grey TIFF of any depth. Its rows are written as bytes, and its tags then corrected."""
    digits = samples.astype(int)[..., None] >> np.arange(bits)[::-1] & 1
    buffer = io.BytesIO(tiff(np.packbits(digits.reshape(len(samples), -1), axis=1), **options))
    with tifffile.TiffFile(buffer) as file:
        file.pages[0].tags["BitsPerSample"].overwrite(bits)
        file.pages[0].tags["ImageWidth"].overwrite(samples.shape[1])
    return buffer.getvalue()


def png_chunk(name, content):
    return len(content).to_bytes(4) + name + content + zlib.crc32(name + content).to_bytes(4)


def with_chunk(png, chunk, before=b"IDAT"):
    position = png.index(before) - 4
    return png[:position] + chunk + png[position:]


def data_url(image):
    data = image if isinstance(image, bytes) else encoded(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(image, **fields):
    return {"type": "image_url", "image_url": {"url": data_url(image), **fields}}


def ask(question, *images):
    """The messages of one user turn: the images, then the question."""
    content = [*map(image_part, images), {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]
