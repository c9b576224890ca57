"""Qwen2-VL and Qwen2.5-VL: an image is one untiled item, and so is each pair of video frames."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from PIL import Image

from ...engine.checkpoint import Checkpoint
from ...engine.config import Count
from ...engine.errors import StartupError
from ...engine.specs import VisionSpec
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

VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"
FRAMES_PER_ITEM = 2  # the temporal patch size
LOW_DETAIL_TOKENS = 256
TILE_AREA = 448 * 448  # what max_dynamic_patch counts: the tiles of InternVL, whose setting it is
MAX_VIDEO_TOKENS = 115_200  # a long video's frames are scaled down to keep it within this
MIN_FRAME_TOKENS, MAX_FRAME_TOKENS = 128, 768  # the range that Qwen's own tools give a pair
MIN_CHOSEN_FRAME_TOKENS = 32  # if none may be dropped; Qwen3-VL's longest videos have as few


class Areas(Struct, frozen=True):
    """transformers' `size`. Despite their names, these are areas in pixels."""

    shortest_edge: Count | None = None
    longest_edge: Count | None = None


class CheckpointSettings(Struct):
    """A checkpoint's settings, for images or for video."""

    min_pixels: Count | None = None
    max_pixels: Count | None = None
    size: Areas = Areas()
    patch_size: Count | None = None
    merge_size: Count | None = None
    do_resize: bool = True
    resample: Image.Resampling = Image.Resampling.BICUBIC
    fps: FrameRate = 2.0
    min_frames: Count = 4
    max_frames: Count = MAX_SAMPLED_FRAMES

    def areas(self, min_area: int, max_area: int) -> tuple[int, int]:
        return (
            self.min_pixels or self.size.shortest_edge or min_area,
            self.max_pixels or self.size.longest_edge or max_area,
        )


class Overrides(Struct):
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    size: Areas | None = None
    fps: FrameRate | None = None
    num_frames: FrameCount | None = None
    min_frames: FrameCount | None = None
    max_frames: FrameCount | None = None


class Qwen2VL(Preprocessor, frozen=True, kw_only=True):
    placeholder: ClassVar[str] = "<|image_pad|>"
    image_text: ClassVar[str] = f"{VISION_START}<|image_pad|>{VISION_END}"
    video_placeholder: ClassVar[str] = "<|video_pad|>"
    video_text: ClassVar[str] = f"{VISION_START}<|video_pad|>{VISION_END}"
    control_tokens: ClassVar[str] = r"<\|\w+_(start|end|pad)\|>"  # with the markers of boxes
    end_tokens: ClassVar[tuple[str, ...]] = ("<|im_end|>", "<|endoftext|>")

    merge_size: int
    cell: int  # the side in pixels of the square that becomes one token: patch times merge size
    max_tokens: int  # in the largest item that the engine takes
    planned_tokens: int | None = None  # fewer, if the memory plan has lowered that
    resample: int
    min_pixels: int
    max_pixels: int  # in an image or a frame
    video_pixels: tuple[int, int]  # the video processor's own min_pixels and max_pixels
    fps: float
    min_frames: int
    max_frames: int
    num_frames: int | None = None  # if set, overrides the three above
    # One video's own settings.
    min_frame_pixels: int = 0
    max_frame_pixels: int | None = None  # in place of MAX_FRAME_TOKENS
    total_pixels: int | None = None  # in place of the family's limit; a pair counts once

    @classmethod
    def load(cls, checkpoint: Checkpoint, vision: VisionSpec, config: dict[str, Any]) -> Self:
        file = settings_file(checkpoint)
        image = read_settings(checkpoint.image_settings(), CheckpointSettings, file)
        video_file = checkpoint.path("video_preprocessor_config.json")
        video = read_settings(video_settings(checkpoint), CheckpointSettings, video_file)
        if not image.do_resize:
            raise StartupError(f"{file} turns do_resize off, which is unsupported. Turn it on.")
        for name in ("patch_size", "merge_size"):
            if getattr(image, name) not in (None, getattr(vision, name)):
                raise StartupError(
                    f"{file} sets {name} to {getattr(image, name)}, but the vision tower's is "
                    f"{getattr(vision, name)}. Set it to that."
                )
        cell = vision.patch_size * vision.merge_size
        max_tokens = vision.max_item_patches // vision.merge_size**2
        min_area, max_area = image.areas(4 * cell**2, 1280 * cell**2)
        return cls(
            merge_size=vision.merge_size,
            cell=cell,
            max_tokens=max_tokens,
            resample=image.resample.value,
            min_pixels=min_area,
            max_pixels=max_area if max_area // cell**2 <= max_tokens else max_tokens * cell**2,
            video_pixels=video.areas(min_area, max_area),
            fps=video.fps,
            min_frames=video.min_frames,
            max_frames=min(video.max_frames, MAX_SAMPLED_FRAMES),
        )

    def configure(self, kwargs: dict[str, Any]) -> Self:
        changes = read_overrides(kwargs, Overrides)
        size = changes.pop("size", Areas())
        for name, area in [("min_pixels", size.shortest_edge), ("max_pixels", size.longest_edge)]:
            if area and changes.setdefault(name, area) != area:
                raise ValueError(f"size and {name} disagree. Give only one")
        max_area = changes.get("max_pixels", self.max_pixels)
        if max_area // self.cell**2 > self.max_tokens:
            raise ValueError(
                f"max_pixels is {max_area}, but this server takes "
                f"{self.max_tokens * self.cell**2} at most. "
                "Lower it, or start the server with a higher one in --mm-processor-kwargs"
            )
        least = changes.get("min_pixels", 0)
        check_order("min_pixels", least, "max_pixels", self._within_plan(max_area))
        max_frames = changes.get("max_frames", self.max_frames)
        check_order("min_frames", changes.get("min_frames", 0), "max_frames", max_frames)
        if "fps" in changes and changes.setdefault("num_frames", None):
            raise ValueError("fps and num_frames both choose the frames. Give only one")
        if changes.keys() & {"fps", "num_frames"}:
            changes |= {"frames_chosen": True, "list_fps": changes.get("fps", self.list_fps)}
        return replace(self, **changes)

    def with_image_settings(self, part: PartSettings) -> Self:
        least, most = self._areas(part)
        return replace(
            self, min_pixels=least or self.min_pixels, max_pixels=most or self.max_pixels
        )

    def with_video_settings(self, part: PartSettings) -> Self:
        least, most = self._areas(part)
        return replace(
            self,
            max_pixels=most or self.max_pixels,
            min_frame_pixels=least,
            max_frame_pixels=most,
            total_pixels=int(part.total_pixels) if part.total_pixels else None,
            num_frames=self.num_frames and min(self.num_frames, part.max_frames or self.num_frames),
        )

    def limited_to(self, patches: int) -> Self:
        """A request's max_pixels may still be up to `max_tokens`, since it is only a bound."""
        tokens = patches // self.merge_size**2
        return replace(self, planned_tokens=tokens) if tokens < self.max_tokens else self

    def low_detail(self) -> Self:
        return replace(self, max_pixels=min(self.max_pixels, LOW_DETAIL_TOKENS * self.cell**2))

    def layout(self, width: int, height: int) -> Layout:
        size = self._given_size() or self._smart_resize(
            (width, height), self.min_pixels, self._within_plan(self.max_pixels)
        )
        return Layout(size, (self._shape(size, frames=1),), self.placeholder)

    def cut(self, image: Image.Image) -> list[np.ndarray]:
        return [np.asarray(resize(image, self.layout(*image.size).size, self.resample))[None]]

    @property
    def takes_video(self) -> bool:
        return True

    def video_layout(self, video: VideoHeader) -> Layout:
        video = self.timed(video)
        excerpt, first = self.excerpt(video)
        frames = [first + frame for frame in self._sample_frames(excerpt)]
        size = self._given_size() or self._frame_size(video.size, len(frames))
        item_s = FRAMES_PER_ITEM / (len(frames) / excerpt.frames * video.fps)
        frames += frames[-1:] * (-len(frames) % FRAMES_PER_ITEM)
        shape = self._shape(size, FRAMES_PER_ITEM)
        items = tuple(
            replace(shape, seconds=i * item_s) for i in range(len(frames) // FRAMES_PER_ITEM)
        )
        return Layout(size, items, self.video_placeholder * len(items), frames=tuple(frames))

    def shrink_video(self, video: VideoHeader, tokens: int, text_per_item: float) -> Self:
        """Lowers the resolution, and then the number of frames."""
        pair_tokens = int(tokens / len(self.video_layout(video).items) - text_per_item)
        least = MIN_CHOSEN_FRAME_TOKENS if self.frames_chosen else MIN_FRAME_TOKENS
        area = min(max(pair_tokens, least) * self.cell**2, self._max_frame_area())
        smaller = replace(self, max_frame_pixels=area)
        if self.frames_chosen:
            return smaller
        # The fewer frames there are, the larger each may be.
        (pair,) = replace(smaller, max_frames=FRAMES_PER_ITEM).video_layout(video).items
        count = int(tokens / (pair.tokens + text_per_item)) * FRAMES_PER_ITEM
        return replace(smaller, max_frames=min(max(count, self.min_frames), self.max_frames))

    def cut_video(self, frames: Iterable[Image.Image], layout: Layout) -> Iterator[np.ndarray]:
        resized = (np.asarray(resize(frame, layout.size, self.resample)) for frame in frames)
        return (np.stack(pair) for pair in zip(resized, resized, strict=True))

    @property
    def _item_tokens(self) -> int:
        return self.planned_tokens or self.max_tokens

    def _within_plan(self, area: int) -> int:
        return min(area, self.planned_tokens * self.cell**2) if self.planned_tokens else area

    def _areas(self, part: PartSettings) -> tuple[int, int | None]:
        """A part's maximum is only a bound, so one above the server's is lowered, not refused."""
        least, most = part.areas(TILE_AREA)
        tokens = self._item_tokens
        limit = tokens * self.cell**2
        if part.resized and math.prod(round(s / self.cell) for s in part.resized) > tokens:
            raise ValueError(
                f"resized_width and resized_height exceed the {limit} pixels that this server "
                "takes. Lower them, or start it with a higher max_pixels in --mm-processor-kwargs"
            )
        if most and most // self.cell**2 > tokens:
            most = limit
        name = "min_pixels" if least == int(part.min_pixels or 0) else "min_dynamic_patch's area"
        check_order(name, least, "max_pixels", most or self._within_plan(self.max_pixels))
        return least, most

    def _given_size(self) -> Size | None:
        cell_area = self.cell**2
        return self.resized and self._smart_resize(
            self.resized, 4 * cell_area, self._item_tokens * cell_area
        )

    def _frame_count(self, video: VideoHeader) -> int:
        by_rate = video.frames if video.sampled else int(video.duration_s * self.fps)
        by_rate = min(max(by_rate, self.min_frames), self.max_frames)
        return min(self.num_frames or by_rate, video.frames)

    def _sample_frames(self, video: VideoHeader) -> list[int]:
        count = self._frame_count(video)
        if self.num_frames:
            count = min(round(count / FRAMES_PER_ITEM) * FRAMES_PER_ITEM, video.frames)
        if not (video.sampled and count == video.frames):
            count = max(count - count % FRAMES_PER_ITEM, 1)
        return [index * video.frames // count for index in range(count)]

    def _frame_size(self, size: Size, count: int) -> Size:
        min_area, max_area = self.video_pixels
        frame_budget = MAX_VIDEO_TOKENS * self.cell**2 * FRAMES_PER_ITEM // count
        max_area = self._frame_area(min(max_area, frame_budget), count)
        return self._smart_resize(size, max(min_area, self.min_frame_pixels), max_area)

    def _frame_area(self, default: int, count: int) -> int:
        """The most pixels in each of `count` frames, where the family would allow `default`."""
        area = max(default, int(self.video_pixels[0] * 1.05))
        if self.total_pixels:
            least = int((self.min_frame_pixels or MIN_FRAME_TOKENS * self.cell**2) * 1.05)
            area = max(self.total_pixels * FRAMES_PER_ITEM // count, least)
        area = max(min(area, self._max_frame_area()), int(self.min_frame_pixels * 1.05))
        return self._within_plan(min(area, self.max_pixels))

    def _max_frame_area(self) -> int:
        return self.max_frame_pixels or MAX_FRAME_TOKENS * self.cell**2

    def _shape(self, size: Size, frames: int) -> ItemShape:
        width, height = size
        rows, columns = height // self.cell, width // self.cell
        patches = rows * columns * self.merge_size**2
        return ItemShape(frames, height, width, patches, rows * columns, (rows, columns))

    def _smart_resize(self, size: Size, min_area: int, max_area: int, frames: int = 1) -> Size:
        """Qwen's smart_resize: whole cells, about the same aspect ratio, and a bounded total area.

        The floating-point operations match transformers'; others would sometimes give another size.
        """
        cell, area, min_area = self.cell, frames * math.prod(size), min(min_area, max_area)
        cells = [round(side / cell) for side in size]
        rounded_area = frames * math.prod(cells) * cell**2
        if rounded_area > max_area:
            cells = [max(math.floor(side / math.sqrt(area / max_area) / cell), 1) for side in size]
        elif rounded_area < min_area:
            cells = [math.ceil(side * math.sqrt(min_area / area) / cell) for side in size]
        # A thin strip's short side is rounded up, which can take the item past the engine's limit.
        longer = cells.index(max(cells))
        cells[1 - longer] = min(cells[1 - longer], self._item_tokens)
        cells[longer] = min(cells[longer], self._item_tokens // cells[1 - longer])
        return cells[0] * cell, cells[1] * cell
