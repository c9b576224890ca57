"""The settings that one image or video part may carry, under the names that clients use."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .settings import FrameCount, FrameRate

Area = Annotated[float, Meta(ge=0, le=1e15)]  # clients compute it, so it need not be whole
MaxArea = Annotated[float, Meta(ge=1, le=1e15)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class PartSettings(Struct, frozen=True):
    """OpenAI's, LMDeploy's and qwen-vl-utils'. An image has no use for the second group."""

    detail: Literal["auto", "low", "medium", "high", "original"] | None = None
    min_pixels: Area | None = None
    max_pixels: MaxArea | None = None
    min_dynamic_patch: Positive | None = None
    max_dynamic_patch: Positive | None = None
    resized_width: Positive | None = None
    resized_height: Positive | None = None

    fps: FrameRate | None = None
    nframes: FrameCount | None = None
    num_frames: FrameCount | None = None  # a synonym
    min_frames: FrameCount | None = None
    max_frames: Positive | None = None
    total_pixels: MaxArea | None = None
    video_start: Seconds | None = None
    video_end: Seconds | None = None

    def __post_init__(self) -> None:
        if bool(self.resized_width) != bool(self.resized_height):
            raise ValueError("resized_width and resized_height go together. Give both")
        if self.nframes and self.num_frames not in (None, self.nframes):
            raise ValueError("nframes and num_frames disagree. Give only one")

    @property
    def has_numbers(self) -> bool:
        return self != PartSettings(self.detail)

    @property
    def resized(self) -> tuple[int, int] | None:
        width, height = self.resized_width, self.resized_height
        return (width, height) if width and height else None

    @property
    def low_detail(self) -> bool:
        """As in LMDeploy, a number of tiles overrides `detail`. So does a size."""
        return self.detail == "low" and not (self.max_dynamic_patch or self.resized)

    def areas(self, tile_area: int) -> tuple[int, int | None]:
        """The least and the most pixels, for a family that counts those instead of tiles."""
        least = max(self.min_pixels or 0, (self.min_dynamic_patch or 0) * tile_area)
        bounds = [self.max_pixels, (self.max_dynamic_patch or 0) * tile_area]
        return int(least), min((int(bound) for bound in bounds if bound), default=None)
