"""Runs a checkpoint's own processor, for the transformers back end.

That imports torch. So only media processes and workers call it, never the frontend or the core.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from .errors import VergenceError
from .specs.hf import ProcessorSpec

Size = tuple[int, int]

# Each image is processed inside this prompt, since a processor expects one.
BEFORE, AFTER = "Look:", "What does this picture show? Say it in a few words"
MIN_SIDE, MAX_ASPECT = 64, 20  # of an image that the processor would not take as it came
SHRINK_ATTEMPTS, SHRINK_MARGIN = 12, 0.97


class UnprocessableImage(VergenceError):
    pass


@dataclass(frozen=True)
class ProcessedImage:
    size: Size  # that the processor was given
    inputs: dict[str, np.ndarray]  # of the model's forward
    tokens: range  # the image's, within the input ids
    span: range  # of those, the stretch whose embeddings it changes

    @property
    def ids(self) -> list[int]:
        return self.inputs["input_ids"][0].tolist()

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of tokens, for M-RoPE."""
        if "image_grid_thw" not in self.inputs:
            return 0, 0
        _, height, width = self.inputs["image_grid_thw"][0].tolist()
        merge = max(math.isqrt(height * width // len(self.span)), 1)
        return height // merge, width // merge


@lru_cache(maxsize=4)
def load_processor(folder: str) -> Any:
    from transformers import AutoImageProcessor, AutoProcessor
    from transformers.utils import logging

    logging.set_verbosity_error()
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    if hasattr(processor, "image_processor"):
        with suppress(ValueError, ImportError):  # the native families' pixels are Pillow's too
            processor.image_processor = AutoImageProcessor.from_pretrained(
                folder, backend="pil", trust_remote_code=False
            )
    return processor


def model_inputs(
    spec: ProcessorSpec, text: str | None, images: Sequence[Image.Image]
) -> dict[str, np.ndarray]:
    inputs = load_processor(spec.folder)(
        text=text and [text],
        images=[[*images]] if spec.nested else [*images],
        return_tensors="pt",
        **json.loads(spec.settings),
    )
    inputs.pop("labels", None)
    return {
        name: (value.float() if value.is_floating_point() else value).numpy()
        for name, value in inputs.items()
        if value is not None
    }


def process(spec: ProcessorSpec, image: Image.Image) -> ProcessedImage:
    try:
        inputs = model_inputs(spec, f"{BEFORE}{spec.placeholder}{AFTER}", [image])
    except (ValueError, ArithmeticError, RuntimeError) as error:
        raise UnprocessableImage(str(error).strip().rstrip(".")) from None
    ids, (before, after) = inputs["input_ids"][0], spec.margins
    tokens = range(len(before), len(ids) - len(after))
    filled = np.flatnonzero(np.isin(ids, [*spec.filled_ids])).tolist()
    if not filled or (*ids[: tokens.start], *ids[tokens.stop :]) != before + after:
        raise UnprocessableImage("it gets no tokens of its own")
    return ProcessedImage(image.size, inputs, tokens, range(filled[0], filled[-1] + 1))


def process_blank(spec: ProcessorSpec, size: Size, max_tokens: int) -> ProcessedImage:
    """A blank image, of this size if the processor takes it and gives at most `max_tokens`."""
    try:
        blank = process(spec, Image.new("RGB", size))
    except UnprocessableImage:
        least = max(MIN_SIDE, max(size) // MAX_ASPECT)
        blank = process(spec, Image.new("RGB", (max(size[0], least), max(size[1], least))))
    for _ in range(SHRINK_ATTEMPTS):
        if len(blank.span) <= max_tokens:
            return blank
        # The processor may have scaled it down already, so the ratio of tokens can be too little.
        factor = SHRINK_MARGIN * math.sqrt(max_tokens / len(blank.span))
        smaller = process(spec, Image.new("RGB", scaled(blank.size, factor)))
        if len(smaller.span) > SHRINK_MARGIN * len(blank.span):
            smaller = process(spec, Image.new("RGB", scaled(smaller.size, factor * 0.75)))
        blank = smaller
    raise UnprocessableImage(f"it takes over {max_tokens} tokens, however small it is made")


def scaled(size: Size, factor: float) -> Size:
    return max(int(size[0] * factor), 1), max(int(size[1] * factor), 1)


def sample_image(size: Size) -> Image.Image:
    """Blobs of colour, the same at each call."""
    blobs = np.random.default_rng(size).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC)
