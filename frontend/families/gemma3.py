"""Gemma 3: every image is stretched to one square tile."""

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
from .layout import ItemShape, Layout
from .part_settings import PartSettings
from .resize import resize
from .settings import read_overrides, read_settings, settings_file


class CheckpointSettings(Struct):
    resample: Image.Resampling = Image.Resampling.BILINEAR
    do_pan_and_scan: bool = False


class Overrides(Struct):
    max_pixels: Count | None = None  # accepted but without effect: there is always one tile
    do_pan_and_scan: bool | None = None


class Gemma3(Preprocessor, frozen=True, kw_only=True):
    placeholder: ClassVar[str] = "<start_of_image>"
    image_text: ClassVar[str] = "<start_of_image>"
    filler: ClassVar[str] = "<image_soft_token>"
    image_caption: ClassVar[tuple[str, str]] = ("\n\n", "\n\n")
    control_tokens: ClassVar[str] = r"<(image_soft_token|end_of_image|mask)>"
    end_tokens: ClassVar[tuple[str, ...]] = ("<end_of_turn>",)

    tile: ItemShape
    resample: int

    @classmethod
    def load(cls, checkpoint: Checkpoint, vision: VisionSpec, config: dict[str, Any]) -> Self:
        file = settings_file(checkpoint)
        settings = read_settings(checkpoint.image_settings(), CheckpointSettings, file)
        if settings.do_pan_and_scan:
            raise StartupError(
                f"{file} turns do_pan_and_scan on, which is unsupported. Turn it off."
            )
        return cls(tile=ItemShape.tile(vision), resample=settings.resample.value)

    def configure(self, kwargs: dict[str, Any]) -> Self:
        if read_overrides(kwargs, Overrides).get("do_pan_and_scan"):
            raise ValueError("do_pan_and_scan is unsupported. Send the crops as further images")
        return self

    def with_image_settings(self, part: PartSettings) -> Self:
        return replace(self, resized=None)

    def low_detail(self) -> Self:
        return self

    def layout(self, width: int, height: int) -> Layout:
        size, text = (
            (self.tile.width, self.tile.height),
            f"{self.placeholder}{self.filler}<end_of_image>",
        )
        return Layout(size, (self.tile,), text, self.image_caption)

    def cut(self, image: Image.Image) -> list[np.ndarray]:
        return [np.asarray(resize(image, (self.tile.width, self.tile.height), self.resample))[None]]
