"""Gemma 4: an image keeps its shape, and is scaled up or down to fill a budget of tokens.

A video is a series of frames with a smaller budget, each after a text timestamp.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from PIL import Image

from ...engine.checkpoint import Checkpoint
from ...engine.config import Count
from ...engine.specs import VisionSpec
from ...engine.specs.gemma import IMAGE_TOKEN_BUDGETS
from .base import Preprocessor
from .layout import ItemShape, Layout, Size, VideoHeader
from .part_settings import PartSettings
from .resize import resize
from .settings import (
    MAX_SAMPLED_FRAMES,
    FrameCount,
    FrameRate,
    check_order,
    read_overrides,
    read_settings,
    settings_file,
    video_settings,
)

BEGIN, END = "<|image>", "<image|>"


class ImageSettings(Struct):
    max_soft_tokens: Count = 280
    resample: Image.Resampling = Image.Resampling.BICUBIC


class VideoSettings(Struct):
    max_soft_tokens: Count = 70
    num_frames: FrameCount = 32


class Overrides(Struct):
    max_soft_tokens: Count | None = None
    max_pixels: Count | None = None
    fps: FrameRate | None = None
    num_frames: FrameCount | None = None
    min_frames: FrameCount | None = None
    max_frames: FrameCount | None = None


class Gemma4(Preprocessor, frozen=True, kw_only=True):
    placeholder: ClassVar[str] = "<|image|>"
    image_text: ClassVar[str] = "<|image|>"
    video_placeholder: ClassVar[str] = "<|video|>"
    video_text: ClassVar[str] = "<|video|>"
    control_tokens: ClassVar[str] = r"<\|?(image|video|audio|mask)\|?>"
    end_tokens: ClassVar[tuple[str, ...]] = ("<turn|>", "<|tool_response>")

    patch_size: int
    merge_size: int
    resample: int
    most_tokens: int  # that the engine was planned for
    image_tokens: int
    frame_tokens: int
    num_frames: int
    fps: float | None = None  # takes the place of `num_frames`
    min_frames: int = 1
    max_frames: int = MAX_SAMPLED_FRAMES

    @classmethod
    def load(cls, checkpoint: Checkpoint, vision: VisionSpec, config: dict[str, Any]) -> Self:
        file, most = settings_file(checkpoint), vision.max_item_tokens
        images = read_settings(checkpoint.image_settings(), ImageSettings, file)
        video = read_settings(video_settings(checkpoint), VideoSettings, file)
        return cls(
            patch_size=vision.patch_size,
            merge_size=vision.merge_size,
            resample=images.resample.value,
            most_tokens=most,
            image_tokens=min(images.max_soft_tokens, most),
            frame_tokens=min(video.max_soft_tokens, most),
            num_frames=video.num_frames,
        )

    def configure(self, kwargs: dict[str, Any]) -> Self:
        changes = read_overrides(kwargs, Overrides)
        if changes.keys() & {"fps", "num_frames"}:
            rate = None if "num_frames" in changes else changes["fps"]
            changes |= {
                "frames_chosen": True,
                "list_fps": changes.get("fps", self.list_fps),
                "fps": rate,
            }
        if tokens := changes.pop("max_soft_tokens", None):
            if tokens not in (budgets := self._budgets):
                raise ValueError(f"max_soft_tokens must be one of {budgets} on this server")
            changes["image_tokens"] = tokens
        max_pixels = changes.pop("max_pixels", None)
        own = replace(self, **changes)
        check_order("min_frames", own.min_frames, "max_frames", own.max_frames)
        return own._within(0, max_pixels)

    def with_image_settings(self, part: PartSettings) -> Self:
        if part.resized:
            return self._within(*[math.prod(part.resized)] * 2)
        return self._within(*part.areas(IMAGE_TOKEN_BUDGETS[2] * self._cell**2))

    def with_video_settings(self, part: PartSettings) -> Self:
        own = replace(self, image_tokens=self.frame_tokens).with_image_settings(part)
        frames = (part.total_pixels or math.inf) / (own.frame_tokens * self._cell**2)
        most = max(int(min(frames, self.max_frames)), 1)
        return replace(self, frame_tokens=own.image_tokens, max_frames=most)

    def low_detail(self) -> Self:
        return replace(
            self, image_tokens=IMAGE_TOKEN_BUDGETS[0], frame_tokens=IMAGE_TOKEN_BUDGETS[0]
        )

    def layout(self, width: int, height: int) -> Layout:
        item = self._item((width, height), self.image_tokens)
        return Layout((item.width, item.height), (item,), f"{BEGIN}{self.placeholder}{END}")

    def cut(self, image: Image.Image) -> list[np.ndarray]:
        return list(self.cut_video([image], self.layout(*image.size)))

    @property
    def takes_video(self) -> bool:
        return True

    def video_layout(self, video: VideoHeader) -> Layout:
        video = self.timed(video)
        excerpt, start = self.excerpt(video)
        count = self._frame_count(excerpt)
        frames = tuple(start + n * excerpt.frames // count for n in range(count))
        first, *later = ("{:02}:{:02} ".format(*divmod(int(n / video.fps), 60)) for n in frames)
        item, frame = (
            self._item(video.size, self.frame_tokens),
            f"{BEGIN}{self.video_placeholder}{END}",
        )
        text = frame + "".join(f" {stamp}{frame}" for stamp in later)
        return Layout((item.width, item.height), (item,) * count, text, (first, ""), frames)

    def shrink_video(self, video: VideoHeader, tokens: int, text_per_item: float) -> Self:
        if self.frames_chosen:
            return self
        count = int(tokens / (self._item(video.size, self.frame_tokens).tokens + text_per_item))
        return replace(self, max_frames=min(max(count, self.min_frames), self.max_frames))

    def cut_video(self, frames: Iterable[Image.Image], layout: Layout) -> Iterator[np.ndarray]:
        return (np.asarray(resize(frame, layout.size, self.resample))[None] for frame in frames)

    @property
    def _cell(self) -> int:
        """The side of a token, in pixels."""
        return self.patch_size * self.merge_size

    @property
    def _budgets(self) -> list[int]:
        return [tokens for tokens in IMAGE_TOKEN_BUDGETS if tokens <= self.most_tokens]

    def _within(self, min_pixels: int, max_pixels: int | None) -> Self:
        """Moves to the nearest budget within these bounds. The upper one prevails."""
        budgets, area = self._budgets, self._cell**2
        least = min((n for n in budgets if n * area >= min_pixels), default=budgets[-1])
        most = max((n for n in budgets if n * area <= (max_pixels or math.inf)), default=budgets[0])
        image_tokens = min(max(self.image_tokens, least), most)
        return replace(self, image_tokens=image_tokens, frame_tokens=min(self.frame_tokens, most))

    def _frame_count(self, video: VideoHeader) -> int:
        count = int(video.duration_s * self.fps) if self.fps else self.num_frames
        if video.sampled and not self.frames_chosen:
            count = video.frames
        return min(max(count, self.min_frames), self.max_frames, video.frames)

    def _item(self, size: Size, tokens: int) -> ItemShape:
        (width, height), cell = self.resized or size, self._cell
        scale = math.sqrt(tokens * cell**2 / (width * height))
        columns, rows = int(scale * width / cell), int(scale * height / cell)
        if not rows:
            columns, rows = min(width // height, tokens), 1
        elif not columns:
            columns, rows = 1, min(height // width, tokens)
        count = rows * columns
        return ItemShape(1, rows * cell, columns * cell, count * self.merge_size**2, count)
