"""The requests of the GPU check, which the engine and transformers both get."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .interpreter import is_interpreted
from .models import QWEN_7B, Config, tiny_config

DEVICE = "cpu" if is_interpreted() else "cuda"
QUESTION = "Describe this photo in detail."
IMAGE_THROUGHPUT, FIRST_TOKEN, ONE_STREAM = "Photos", "First token after a photo", "Decoding 1"


class Traffic(NamedTuple):
    model: Config
    photo: tuple[int, int]
    phone_photo: tuple[int, int]
    photos: int  # sent at once
    answer_tokens: int  # for each photo
    streams: int
    stream_tokens: int


TRAFFIC = (
    Traffic(tiny_config("qwen2_5_vl"), (56, 56), (112, 84), 2, 2, 2, 4)
    if is_interpreted()
    else Traffic(QWEN_7B, (1024, 768), (4032, 3024), 64, 64, 64, 512)
)


def noise_image(seed: int, width: int, height: int) -> Image.Image:
    """Smooth enough to compress as a photo does."""
    shape = max(height // 8, 1), max(width // 8, 1), 3
    small = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    return Image.fromarray(small).resize((width, height))


def jpeg(seed: int, size: tuple[int, int]) -> bytes:
    noise_image(seed, *size).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def turn(text: str, images: Sequence[Image.Image | bytes] = ()) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
