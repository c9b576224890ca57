"""The interface that each model family implements, in three parts: prompts, images and video."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace
from PIL import Image

from ...engine.checkpoint import Checkpoint
from ...engine.protocol import EncoderItem
from ...engine.specs import VisionSpec
from ..errors import InvalidValue
from .layout import Layout, Size, VideoHeader
from .part_settings import PartSettings
from .settings import MAX_SAMPLED_FRAMES


class PromptConventions(Struct, frozen=True):
    """How a family's prompts are written. These are constants of the class."""

    placeholder: ClassVar[str]  # the control token that a chat template writes for an image
    image_text: ClassVar[str] = ""  # an image in a prompt: the placeholder and any tokens around it
    filler: ClassVar[str] = ""  # the token that an image's embeddings replace, if it is another
    image_caption: ClassVar[tuple[str, str]] = ("", "")  # plain text around every `image_text`
    video_placeholder: ClassVar[str] = ""  # `placeholder` and `image_text`, for a video
    video_text: ClassVar[str] = ""
    other_spellings: ClassVar[tuple[str, ...]] = ()  # that users may type in place of `image_text`
    end_tokens: ClassVar[tuple[str, ...]] = ()  # stop tokens, in addition to the checkpoint's EOS
    # A regex for the special tokens, beside the chat template's, that answers leave out by default.
    control_tokens: ClassVar[str] = ""
    needs_bos: ClassVar[bool] = False  # prompts begin with BOS even if the tokenizer adds none
    max_images: ClassVar[int | None] = None  # in one prompt
    # For a prompt with images: text that goes around all of it, and whether BOS goes before that.
    frame: ClassVar[tuple[str, str]] = ("", "")
    adds_start: ClassVar[bool] = True
    sample: ClassVar[tuple[str, tuple[int, ...]]] = ("", ())  # a raw prompt, and its right ids

    @classmethod
    def chat_template(cls, config: dict[str, Any], model_name: str = "") -> str | None:
        """A Jinja template, for a checkpoint that builds its prompts in Python code of its own."""
        return None


class ImageProcessing(Struct, frozen=True):
    """How an image is resized and tiled. Every family implements this."""

    imports_torch: ClassVar[bool] = False  # if so, only a media process may call `layout`

    def warm_up(self) -> None:
        """Loads whatever a media process would otherwise load during its first job."""

    def layout(self, width: int, height: int) -> Layout:
        raise NotImplementedError

    def with_image_settings(self, part: PartSettings) -> Self:
        """Applies a part's areas and numbers of tiles, or raises ValueError."""
        raise NotImplementedError

    def cut(self, image: Image.Image) -> list[np.ndarray]:
        """Resizes and tiles an RGB image into the items of its `layout`, in a media process."""
        raise NotImplementedError

    def encoder_items(self, image: Image.Image, layout: Layout, key: bytes) -> list[EncoderItem]:
        """`key` stands for these settings in the digests."""
        return pixel_items(self.cut(image), layout, key)


class VideoProcessing(Struct, frozen=True):
    """How a video's frames are sampled and resized. Only some families implement this."""

    @property
    def takes_video(self) -> bool:
        return False

    def video_layout(self, video: VideoHeader) -> Layout:
        raise NotImplementedError

    def with_video_settings(self, part: PartSettings) -> Self:
        """Applies a part's settings for the size of its frames, or raises ValueError."""
        raise NotImplementedError

    def shrink_video(self, video: VideoHeader, tokens: int, text_per_item: float) -> Self:
        """Settings that bring the video within `tokens`, as far as explicit ones allow."""
        raise NotImplementedError

    def cut_video(self, frames: Iterable[Image.Image], layout: Layout) -> Iterator[np.ndarray]:
        """Turns the frames that `layout` sampled into its items, in a media process."""
        raise NotImplementedError


class Preprocessor(PromptConventions, ImageProcessing, VideoProcessing, frozen=True, kw_only=True):
    """One family's processor. A subclass's fields are all of its settings, so it is a cache key."""

    resized: Size | None = None  # the size to lay out, in place of the file's own
    excerpt_s: tuple[float, float] = (0.0, math.inf)  # the part of a video that is sampled
    frames_chosen: bool = False  # by fps or num_frames, so that `shrink_video` drops none
    list_fps: float | None = None  # `fps`, if it was given: the rate of a list of frames

    @classmethod
    def load(cls, checkpoint: Checkpoint, vision: VisionSpec, config: dict[str, Any]) -> Self:
        """`config` is config.json. Raises StartupError if the settings do not suit the encoder."""
        raise NotImplementedError

    def configure(self, kwargs: dict[str, Any]) -> Self:
        """Applies mm_processor_kwargs, or raises ValueError. Every family takes `max_pixels`."""
        raise NotImplementedError

    def limited_to(self, patches: int) -> Self:
        """The settings whose items have at most this many patches. Tiles never have more."""
        return self

    def low_detail(self) -> Self:
        """The settings for OpenAI's `"detail": "low"`."""
        raise NotImplementedError

    def for_part(self, part: PartSettings, is_video: bool) -> Self:
        """Applies one part's own settings, or raises ValueError."""
        own = replace(self, resized=part.resized)
        if is_video:
            end_s = math.inf if part.video_end is None else part.video_end
            frames = {
                "fps": part.fps,
                "num_frames": part.nframes or part.num_frames,
                "min_frames": part.min_frames,
                "max_frames": part.max_frames and min(part.max_frames, MAX_SAMPLED_FRAMES),
            }
            own = replace(own, excerpt_s=(part.video_start or 0.0, end_s))
            own = own.configure(frames).with_video_settings(part)
        else:
            own = own.with_image_settings(part)
        return own.low_detail() if part.low_detail else own

    def timed(self, video: VideoHeader) -> VideoHeader:
        """A list of frames has no rate of its own, so `fps` gives it one, as in vLLM."""
        return replace(video, fps=self.list_fps) if video.sampled and self.list_fps else video

    def excerpt(self, video: VideoHeader) -> tuple[VideoHeader, int]:
        """The stretch to sample, as a video of its own, and the number of its first frame."""
        start, end = (seconds * video.fps for seconds in self.excerpt_s)
        first, last = math.ceil(start), math.floor(min(end, video.frames - 1))
        if first > last:
            raise InvalidValue(
                f"No frame lies between video_start and video_end. The video lasts "
                f"{video.duration_s:.1f} s: give times within that, the earlier one first."
            )
        return replace(video, frames=last + 1 - first), first

    def layout_of(self, header: Size | VideoHeader) -> Layout:
        if isinstance(header, VideoHeader):
            return self.video_layout(header)
        return self.layout(*header)


def pixel_items(cut: Iterable[np.ndarray], layout: Layout, key: bytes) -> list[EncoderItem]:
    def digest(pixels: np.ndarray) -> bytes:
        hasher = blake3(msgspec.msgpack.encode([key, pixels.shape]))
        return hasher.update(pixels.ravel().data).digest()

    return [
        EncoderItem(digest(pixels), pixels, shape.patches, shape.tokens)
        for pixels, shape in zip(cut, layout.items, strict=True)
    ]


def split_into_tiles(image: Image.Image, side: int) -> list[Image.Image]:
    """Square tiles, in row-major order."""
    return [
        image.crop((left, top, left + side, top + side))
        for top in range(0, image.height, side)
        for left in range(0, image.width, side)
    ]
