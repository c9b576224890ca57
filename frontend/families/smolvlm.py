"""SmolVLM and Idefics3: a grid of square tiles, then a global view of the whole image as one more.

SmolVLM2 also takes video, as a series of global views with text timestamps.
"""

import math
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace
from PIL import Image

from ...engine.checkpoint import Checkpoint
from ...engine.config import Count
from ...engine.errors import StartupError
from ...engine.specs import VisionSpec
from .base import Preprocessor, split_into_tiles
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

BOUNDARY = "<fake_token_around_image>"
GLOBAL_VIEW = f"{BOUNDARY}<global-img><image>{BOUNDARY}"
SKIPPED_END_S = 1  # at each end of a long video
UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"

MAX_EDGE = 4096

Edge = Annotated[int, Meta(ge=1, le=MAX_EDGE)]


class LongestEdge(Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: Edge


class VideoSampling(Struct, frozen=True):
    fps: FrameRate
    max_frames: Count


class CheckpointSettings(Struct):
    """A checkpoint's settings, with transformers' defaults."""

    size: LongestEdge = LongestEdge(4 * 364)
    max_image_size: LongestEdge = LongestEdge(364)
    do_resize: bool = True
    do_image_splitting: bool = True
    resample: Image.Resampling = Image.Resampling.LANCZOS
    video_sampling: VideoSampling | None = None


class Overrides(Struct):
    size: LongestEdge | None = None
    longest_edge: Edge | None = None
    do_image_splitting: bool | None = None
    max_pixels: Count | None = None


class VideoOverrides(Overrides):
    fps: FrameRate | None = None
    num_frames: FrameCount | None = None  # in this family, a synonym of max_frames
    min_frames: FrameCount | None = None
    max_frames: FrameCount | None = None


class SmolVLM(Preprocessor, frozen=True, kw_only=True):
    placeholder: ClassVar[str] = "<image>"
    image_text: ClassVar[str] = "<image>"
    video_placeholder: ClassVar[str] = "<image>"
    video_text: ClassVar[str] = "<image>"
    control_tokens: ClassVar[str] = r"<(image|fake_token_around_image|global-img|row_\d+_col_\d+)>"
    end_tokens: ClassVar[tuple[str, ...]] = ("<end_of_utterance>",)

    tile: ItemShape
    resample: int
    longest_edge: int
    do_image_splitting: bool
    min_pixels: int = 0  # in the grid of tiles
    max_pixels: int | None = None
    fps: float = 0.0
    min_frames: int = 1
    max_frames: int = 0  # 0 if it takes no video

    @classmethod
    def load(cls, checkpoint: Checkpoint, vision: VisionSpec, config: dict[str, Any]) -> Self:
        processor, file = checkpoint.read_json("processor_config.json"), settings_file(checkpoint)
        sampling = {"video_sampling": video_settings(checkpoint).get("video_sampling")}
        settings = read_settings(sampling | checkpoint.image_settings(), CheckpointSettings, file)
        tile = ItemShape.tile(vision)
        side, tokens = tile.width, tile.tokens
        if not settings.do_resize:
            raise StartupError(f"{file} turns do_resize off, which is unsupported. Turn it on.")
        if settings.max_image_size.longest_edge != side:
            raise StartupError(
                f"{file} cuts tiles of {settings.max_image_size.longest_edge} pixels, but the "
                f"vision tower takes {side}. Set its max_image_size to that."
            )
        if processor.get("image_seq_len", tokens) != tokens:
            raise StartupError(
                f"{checkpoint.path('processor_config.json')} gives a tile "
                f"{processor['image_seq_len']} tokens, but the vision tower yields {tokens}. "
                "Set its image_seq_len to that."
            )
        video = settings.video_sampling or VideoSampling(0.0, 0)
        return cls(
            tile=tile,
            resample=settings.resample.value,
            longest_edge=settings.size.longest_edge,
            do_image_splitting=settings.do_image_splitting,
            fps=video.fps,
            max_frames=min(video.max_frames, MAX_SAMPLED_FRAMES),
        )

    def configure(self, kwargs: dict[str, Any]) -> Self:
        changes = read_overrides(kwargs, VideoOverrides if self.takes_video else Overrides)
        if changes.keys() & {"fps", "num_frames"}:
            changes |= {"frames_chosen": True, "list_fps": changes.get("fps", self.list_fps)}
        if count := changes.pop("num_frames", None):
            changes["max_frames"] = min(count, changes.get("max_frames", count))
        max_frames = changes.get("max_frames", self.max_frames)
        check_order("min_frames", changes.get("min_frames", 0), "max_frames", max_frames)
        size = changes.pop("size", None)
        if size and changes.setdefault("longest_edge", size.longest_edge) != size.longest_edge:
            raise ValueError("size and longest_edge disagree. Give only one")
        return replace(self, **changes)

    def with_image_settings(self, part: PartSettings) -> Self:
        least, most = part.areas(self.tile.width * self.tile.height)
        most = most or self.max_pixels
        name = "min_pixels" if least == int(part.min_pixels or 0) else "min_dynamic_patch's area"
        check_order(name, least, "max_pixels", min(most or MAX_EDGE**2, MAX_EDGE**2))
        edge = max(part.resized) if part.resized else self.longest_edge
        check_order("resized_width or resized_height", edge, "the longest edge", MAX_EDGE)
        return replace(self, longest_edge=edge, min_pixels=least, max_pixels=most)

    def with_video_settings(self, part: PartSettings) -> Self:
        """A frame is always one tile, so only their total area can change."""
        tiles = (part.total_pixels or math.inf) / (self.tile.width * self.tile.height)
        return replace(self, resized=None, max_frames=max(int(min(tiles, self.max_frames)), 1))

    def low_detail(self) -> Self:
        return replace(self, longest_edge=self.tile.width, do_image_splitting=False)

    def layout(self, width: int, height: int) -> Layout:
        _, canvas = self._sizes(width, height)
        columns, rows = self._grid(canvas)
        lines = [
            "".join(
                f"{BOUNDARY}<row_{row}_col_{column}><image>" for column in range(1, columns + 1)
            )
            for row in range(1, rows + 1)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return Layout(canvas, (self.tile,) * (columns * rows + 1), grid + GLOBAL_VIEW)

    def cut(self, image: Image.Image) -> list[np.ndarray]:
        # Resizing straight to the canvas would be faster, but the model was trained on two resizes.
        for size in self._sizes(*image.size):
            image = resize(image, size, self.resample)
        side = self.tile.width
        tiles = split_into_tiles(image, side) if any(self._grid(image.size)) else []
        tiles.append(resize(image, (side, side), self.resample))
        return [np.asarray(tile)[None] for tile in tiles]

    @property
    def takes_video(self) -> bool:
        return self.max_frames > 0

    def video_layout(self, video: VideoHeader) -> Layout:
        video = self.timed(video)
        excerpt, start = self.excerpt(video)
        frames = [start + frame for frame in self._sample_frames(excerpt)]
        times = (divmod(int(frame / video.fps), 60) for frame in frames)
        first, *later = (f"\nFrame from {minute:02}:{second:02}:" for minute, second in times)
        introduction = (
            f"You are provided the following series of {_in_words(len(frames))} frames from a "
            f"{timedelta(seconds=int(video.duration_s))} [H:MM:SS] video.\n"
        )
        return Layout(
            (self.tile.width, self.tile.height),
            (self.tile,) * len(frames),
            GLOBAL_VIEW + "".join(stamp + GLOBAL_VIEW for stamp in later),
            caption=(introduction + first, "\n\n"),
            frames=tuple(frames),
        )

    def shrink_video(self, video: VideoHeader, tokens: int, text_per_item: float) -> Self:
        if self.frames_chosen:
            return self
        count = int(tokens / (self.tile.tokens + text_per_item))
        return replace(self, max_frames=min(max(count, self.min_frames), self.max_frames))

    def cut_video(self, frames: Iterable[Image.Image], layout: Layout) -> Iterator[np.ndarray]:
        whole = replace(self, do_image_splitting=False)
        return (whole.cut(frame)[0] for frame in frames)

    def _sample_frames(self, video: VideoHeader) -> list[int]:
        count = min(max(round(self.fps * video.duration_s), self.min_frames), self.max_frames)
        first, last = 0, video.frames - 1
        if video.duration_s - 2 * SKIPPED_END_S > self.max_frames * self.fps:
            first = int(SKIPPED_END_S * video.fps)
            last = min(int(video.frames - SKIPPED_END_S * video.fps), last)
        return np.unique(np.linspace(first, last, count, dtype=int)).tolist()

    def _sizes(self, width: int, height: int) -> tuple[Size, Size]:
        """The image scaled to its longest edge, and then stretched to a canvas of whole tiles."""
        width, height = self.resized or (width, height)
        least = math.ceil(math.sqrt(self.min_pixels * max(width / height, height / width)))
        side, edge = self.tile.width, max(self.longest_edge, min(least, MAX_EDGE))
        while True:
            scaled = _scale(width, height, edge)
            canvas = _stretch(*scaled, side) if self.do_image_splitting else (side, side)
            if math.prod(canvas) <= max(self.max_pixels or math.inf, side**2):
                return scaled, canvas
            edge = min(max(canvas) - side, edge - 1)

    def _grid(self, canvas: Size) -> Size:
        """Columns and rows. A canvas of one tile has no grid, only the global view."""
        columns, rows = (length // self.tile.width for length in canvas)
        return (columns, rows) if columns * rows > 1 else (0, 0)


def _in_words(number: int) -> str:
    """A number below a thousand, in English words."""
    if number >= 100:
        hundreds, rest = divmod(number, 100)
        return f"{_in_words(hundreds)} hundred" + (f" and {_in_words(rest)}" if rest else "")
    if number >= 20:
        tens, rest = divmod(number, 10)
        return TENS.split()[tens - 2] + (f"-{_in_words(rest)}" if rest else "")
    return UNITS.split()[number]


# These two round through a floating-point ratio, as transformers does: exact arithmetic would
# sometimes give another size.


def _scale(width: int, height: int, edge: int) -> Size:
    ratio = width / height
    short = int(edge / ratio if width >= height else edge * ratio)
    short = max(short + short % 2, 1)
    return (edge, short) if width >= height else (short, edge)


def _stretch(width: int, height: int, side: int) -> Size:
    ratio = width / height
    long = math.ceil(max(width, height) / side) * side
    short = math.ceil(int(long / ratio if width >= height else long * ratio) / side) * side
    short = max(short, side)
    return (long, short) if width >= height else (short, long)
