"""The interface that each model family implements, in three parts: prompts, images and video."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import numpy as np
from msgspec import Struct
from PIL import Image

from ...engine.checkpoint import Checkpoint
from ...engine.specs import VisionSpec
from .layout import Layout, Size, VideoHeader


class PromptConventions(Struct, frozen=True):
    """How a family's prompts are written. These are constants of the class."""

    placeholder: ClassVar[str]  # the control token that a chat template writes for an image
    image_text: ClassVar[str] = ""  # an image in a prompt: the placeholder and any tokens around it
    video_placeholder: ClassVar[str] = ""  # the same two for a video
    video_text: ClassVar[str] = ""
    other_spellings: ClassVar[tuple[str, ...]] = ()  # that users may type in place of `image_text`
    end_tokens: ClassVar[tuple[str, ...]] = ()  # stop tokens, in addition to the checkpoint's EOS
    needs_bos: ClassVar[bool] = False  # prompts begin with BOS even if the tokenizer adds none
    max_images: ClassVar[int | None] = None  # in one prompt

    @classmethod
    def chat_template(cls, config: dict[str, Any]) -> str | None:
        """A Jinja template, for a checkpoint that builds its prompts in Python code of its own."""
        return None


class ImageProcessing(Struct, frozen=True):
    """How an image is resized and tiled. Every family implements this."""

    def layout(self, width: int, height: int) -> Layout:
        raise NotImplementedError

    def cut(self, image: Image.Image) -> list[np.ndarray]:
        """Resizes and tiles an RGB image into the items of its `layout`, in a media process."""
        raise NotImplementedError


class VideoProcessing(Struct, frozen=True):
    """How a video's frames are sampled and resized. Only some families implement this."""

    @property
    def takes_video(self) -> bool:
        return False

    def video_layout(self, video: VideoHeader) -> Layout:
        raise NotImplementedError

    def cut_video(self, frames: Iterable[Image.Image], layout: Layout) -> Iterator[np.ndarray]:
        """Turns the frames that `layout` sampled into its items, in a media process."""
        raise NotImplementedError


class Preprocessor(PromptConventions, ImageProcessing, VideoProcessing, frozen=True, kw_only=True):
    """One family's processor. A subclass's fields are all of its settings, so it is a cache key."""

    @classmethod
    def load(cls, checkpoint: Checkpoint, vision: VisionSpec, config: dict[str, Any]) -> Self:
        """`config` is config.json. Raises StartupError if the settings do not suit the encoder."""
        raise NotImplementedError

    def configure(self, kwargs: dict[str, Any]) -> Self:
        """Applies mm_processor_kwargs, or raises ValueError. Every family takes `max_pixels`."""
        raise NotImplementedError

    def low_detail(self) -> Self:
        """The settings for OpenAI's `"detail": "low"`."""
        raise NotImplementedError

    def layout_of(self, header: Size | VideoHeader) -> Layout:
        if isinstance(header, VideoHeader):
            return self.video_layout(header)
        return self.layout(*header)


def split_into_tiles(image: Image.Image, side: int) -> list[Image.Image]:
    """Square tiles, in row-major order."""
    return [
        image.crop((left, top, left + side, top + side))
        for top in range(0, image.height, side)
        for left in range(0, image.width, side)
    ]
