"""What an image or a video turns into, worked out from its header before any pixel is decoded."""

import math
from typing import Self

from msgspec import Struct

from ...engine.specs import VisionSpec

Size = tuple[int, int]  # width and height


class VideoHeader(Struct, frozen=True):
    """A video's size and length, as if it had a constant frame rate."""

    size: Size  # after rotation
    frames: int
    fps: float
    sampled: bool = False  # the client chose these frames, so all of them are wanted

    @property
    def duration_s(self) -> float:
        return self.frames / self.fps


class ItemShape(Struct, frozen=True):
    """The dimensions of one encoder item: a tile, an untiled image, or a group of frames."""

    frames: int
    height: int
    width: int
    patches: int
    tokens: int
    grid: tuple[int, int] = (0, 0)  # these two are copied to the item's MediaSpan
    seconds: float = 0.0

    @classmethod
    def tile(cls, vision: VisionSpec, extra_tokens: int = 0) -> Self:
        """The only shape that a fixed-resolution vision encoder takes."""
        patches = vision.max_item_patches
        side = math.isqrt(patches) * vision.patch_size
        return cls(1, side, side, patches, patches // vision.merge_size**2 + extra_tokens)


class Layout(Struct, frozen=True):
    """The encoder items of one image or video, and the text that stands for them in the prompt."""

    size: Size  # after resizing
    items: tuple[ItemShape, ...]
    # Replaces the placeholder, and has one placeholder for each item. It is tokenized by itself,
    # so it must begin and end with control tokens.
    text: str
    # Plain text that goes before and after the `video_text`, and is tokenized with its neighbours.
    caption: tuple[str, str] = ("", "")
    frames: tuple[int, ...] = ()  # a video's sampled frame numbers, in order, perhaps with repeats
    # From transformers' processor: ids in place of `text`, where among them the one item's span
    # starts, and the size of the arrays that take the place of its pixels.
    token_ids: tuple[int, ...] = ()
    span_start: int = 0
    input_bytes: int = 0

    @property
    def pixel_bytes(self) -> int:
        return self.input_bytes or sum(3 * x.frames * x.height * x.width for x in self.items)
