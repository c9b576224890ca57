"""CogVLM2: one image, stretched to a square, ahead of all the text."""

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
from .settings import read_overrides

PADDING = "<|reserved_special_token_0|>"  # the model has no image token, and pads with this
BOUNDARY_TOKENS = 2  # the encoder puts a learned vector before and after the patches

# The model has no system role, so a system message becomes a line of plain text.
TEMPLATE = r"""
{%- for message in messages %}
    {%- for part in message.content if part.type == "image" %}{{ "PADDING" }}{% endfor %}
{%- endfor %}
{%- for message in messages %}
    {%- set texts = message.content | selectattr("type", "eq", "text") | map(attribute="text") %}
    {%- set text = texts | join("\n") %}
    {%- if message.role == "user" %}
        {%- set answered = loop.last or loop.nextitem.role == "assistant" %}
        {{- "Question: " + text + (" Answer:" if answered else "\n") }}
    {%- else %}
        {{- (" " if message.role == "assistant" else "") + text + "\n" }}
        {{- "Answer:" if loop.last and message.role == "system" }}
    {%- endif %}
{%- endfor %}""".replace("PADDING", PADDING)


class Overrides(Struct):
    max_pixels: Count | None = None  # accepted but without effect: there is always one tile


class CogVLM2(Preprocessor, frozen=True, kw_only=True):
    placeholder: ClassVar[str] = PADDING
    image_text: ClassVar[str] = PADDING
    end_tokens: ClassVar[tuple[str, ...]] = ("<|end_of_text|>", "<|eot_id|>")
    control_tokens: ClassVar[str] = r"<\|\w+\|>"
    needs_bos: ClassVar[bool] = True
    max_images: ClassVar[int | None] = 1

    tile: ItemShape

    @classmethod
    def load(cls, checkpoint: Checkpoint, vision: VisionSpec, config: dict[str, Any]) -> Self:
        return cls(tile=ItemShape.tile(vision, BOUNDARY_TOKENS))

    @classmethod
    def chat_template(cls, config: dict[str, Any], model_name: str = "") -> str | None:
        if (version := config.get("template_version", "chat")) != "chat":
            raise StartupError(
                f"config.json sets template_version to {version}, and only chat is supported. "
                "Give the prompt's format with --chat-template."
            )
        return TEMPLATE

    def configure(self, kwargs: dict[str, Any]) -> Self:
        read_overrides(kwargs, Overrides)
        return self

    def with_image_settings(self, part: PartSettings) -> Self:
        return replace(self, resized=None)  # every image becomes the same tile

    def low_detail(self) -> Self:
        return self

    def layout(self, width: int, height: int) -> Layout:
        return Layout((self.tile.width, self.tile.height), (self.tile,), PADDING)

    def cut(self, image: Image.Image) -> list[np.ndarray]:
        size = self.layout(*image.size).size
        return [np.asarray(resize(image, size, Image.Resampling.BICUBIC))[None]]
