"""InternVL: an image stretched to the nearest grid of square tiles, then a thumbnail."""

import json
import math
import re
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
from .layout import ItemShape, Layout, Size
from .part_settings import PartSettings
from .resize import resize
from .settings import check_order, read_overrides, read_settings, settings_file

MAX_TILES = 128
# Every grid, as columns and rows, from the fewest tiles to the most.
GRIDS = [
    (columns, tiles // columns)
    for tiles in range(1, MAX_TILES + 1)
    for columns in range(1, tiles + 1)
    if tiles % columns == 0
]

TileCount = Annotated[int, Meta(ge=1, le=MAX_TILES)]

# InternVL 1.5 was trained with this text. Only its name tells it from InternVL2-26B.
INTERNVL1_5_NAME = re.compile(r"internvl.chat.*v1[-_.]5", re.IGNORECASE)
INTERNVL1_5_SYSTEM = "You are an AI assistant whose name is InternLM (书生·浦语)."
INTERNVL2_SYSTEM = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，"  # noqa: RUF001
    "英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
INTERNVL2_5_SYSTEM = (
    "你是书生·万象，英文名是InternVL，"  # noqa: RUF001
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)
# By config.json's `template`: the default system text, and the text that ends a turn.
CONVERSATIONS = {
    "internlm2-chat": (INTERNVL2_SYSTEM, "<|im_end|>"),
    "Hermes-2": (INTERNVL2_SYSTEM, "<|im_end|>"),
    "internvl2_5": (INTERNVL2_5_SYSTEM, "<|im_end|>\n"),
}
TEMPLATE = r"""
{%- if messages[0].role != "system" %}{{ "<|im_start|>system\n" + system + end }}{% endif %}
{%- for message in messages %}
    {{- "<|im_start|>" + message.role + "\n" }}
    {%- for part in message.content %}
        {{- "<IMG_CONTEXT>\n" if part.type == "image" else part.text }}
    {%- endfor %}
    {{- end }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif %}"""


class OriginalSettings(Struct):
    """From an original checkpoint's config.json. The model ignores its preprocessor_config.json."""

    min_dynamic_patch: TileCount = 1
    max_dynamic_patch: TileCount = 12
    dynamic_image_size: bool = True
    use_thumbnail: bool = True
    system_message: str | None = None  # here to be validated; `chat_template` reads it


class HfSettings(Struct):
    """From an -hf checkpoint, whose processor tiles even if its crop_to_patches is false."""

    min_patches: TileCount = 1
    max_patches: TileCount = 12
    resample: Image.Resampling = Image.Resampling.BICUBIC


class Overrides(Struct):
    min_dynamic_patch: TileCount | None = None
    max_dynamic_patch: TileCount | None = None
    dynamic_image_size: bool | None = None
    min_patches: TileCount | None = None
    max_patches: TileCount | None = None
    crop_to_patches: bool | None = None
    max_pixels: Count | None = None


SYNONYMS = {
    "min_dynamic_patch": "min_patches",
    "max_dynamic_patch": "max_patches",
    "dynamic_image_size": "crop_to_patches",
}


class InternVL(Preprocessor, frozen=True, kw_only=True):
    placeholder: ClassVar[str] = "<IMG_CONTEXT>"
    image_text: ClassVar[str] = "<IMG_CONTEXT>"
    other_spellings: ClassVar[tuple[str, ...]] = (
        "<img><IMG_CONTEXT></img>",
        "<img><IMAGE_TOKEN></img>",
    )
    # With the markers of boxes, and the tokens of the Qwen or InternLM that it was built on.
    control_tokens: ClassVar[str] = r"</?(img|IMG_CONTEXT|video|box|quad|ref)>|<\|\w+\|>"
    end_tokens: ClassVar[tuple[str, ...]] = ("<|im_end|>", "<|im_start|>")

    tile: ItemShape
    min_patches: int  # tiles in the grid
    max_patches: int
    crop_to_patches: bool = True
    use_thumbnail: bool = True
    resample: int = Image.Resampling.BICUBIC.value
    max_pixels: int | None = None  # in the grid of tiles

    @classmethod
    def load(cls, checkpoint: Checkpoint, vision: VisionSpec, config: dict[str, Any]) -> Self:
        tile = ItemShape.tile(vision)
        if _is_original(config):
            original = read_settings(config, OriginalSettings, checkpoint.path("config.json"))
            return cls(
                tile=tile,
                min_patches=original.min_dynamic_patch,
                max_patches=original.max_dynamic_patch,
                crop_to_patches=original.dynamic_image_size,
                use_thumbnail=original.use_thumbnail,
            )
        hf = read_settings(checkpoint.image_settings(), HfSettings, settings_file(checkpoint))
        return cls(
            tile=tile,
            min_patches=hf.min_patches,
            max_patches=hf.max_patches,
            resample=hf.resample.value,
        )

    @classmethod
    def chat_template(cls, config: dict[str, Any], model_name: str = "") -> str | None:
        if not _is_original(config):
            return None
        if (name := config.get("template")) not in CONVERSATIONS:
            raise StartupError(
                f"config.json sets template to {name}. Supported: {', '.join(CONVERSATIONS)}. "
                "Give the prompt's format with --chat-template."
            )
        system, end = CONVERSATIONS[name]
        if config.get("system_message") is not None:
            system = config["system_message"]
        elif name == "internlm2-chat" and INTERNVL1_5_NAME.search(model_name):
            system = INTERNVL1_5_SYSTEM
        system, end = (json.dumps(text, ensure_ascii=False) for text in (system, end))
        return f"{{% set system, end = {system}, {end} %}}{TEMPLATE}"

    def configure(self, kwargs: dict[str, Any]) -> Self:
        changes: dict[str, Any] = {}
        for name, value in read_overrides(kwargs, Overrides).items():
            if changes.setdefault(field := SYNONYMS.get(name, name), value) != value:
                raise ValueError(f"{field} is given under two names. Give only one")
        most = changes.get("max_patches", self.max_patches)
        check_order("min_patches", changes.get("min_patches", 0), "max_patches", most)
        return replace(self, **changes)

    def with_image_settings(self, part: PartSettings) -> Self:
        tile_area = self.tile.width * self.tile.height
        least, _ = part.areas(tile_area)
        most = min(part.max_dynamic_patch or self.max_patches, MAX_TILES)
        check_order("min_dynamic_patch", part.min_dynamic_patch or 0, "max_dynamic_patch", most)
        check_order("min_pixels", least, "the area of max_dynamic_patch tiles", most * tile_area)
        return replace(
            self,
            min_patches=math.ceil(least / tile_area) or self.min_patches,
            max_patches=most,
            crop_to_patches=self.crop_to_patches or bool(part.max_dynamic_patch),
            max_pixels=int(part.max_pixels) if part.max_pixels else self.max_pixels,
        )

    def low_detail(self) -> Self:
        return replace(self, crop_to_patches=False)

    def layout(self, width: int, height: int) -> Layout:
        columns, rows = self._grid(*self.resized or (width, height))
        count = columns * rows + (self.use_thumbnail and columns * rows > 1)
        size = columns * self.tile.width, rows * self.tile.height
        return Layout(size, (self.tile,) * count, f"<img>{self.placeholder * count}</img>")

    def cut(self, image: Image.Image) -> list[np.ndarray]:
        layout, side = self.layout(*image.size), self.tile.width
        tiles = split_into_tiles(resize(image, layout.size, self.resample), side)
        if len(tiles) < len(layout.items):
            tiles.append(resize(image, (side, side), self.resample))
        return [np.asarray(tile)[None] for tile in tiles]

    def _grid(self, width: int, height: int) -> Size:
        tile_area = self.tile.width * self.tile.height
        most = self.max_patches if self.crop_to_patches else 1
        if self.max_pixels:
            most = min(most, max(self.max_pixels // tile_area, 1))
        least = min(self.min_patches, most)
        grids = [(columns, rows) for columns, rows in GRIDS if least <= columns * rows <= most]
        errors = [abs(width / height - columns / rows) for columns, rows in grids]
        least_error = min(errors)
        nearest = [grid for grid, error in zip(grids, errors, strict=True) if error == least_error]
        # Among grids of equal aspect ratio, the largest that the image more than half fills.
        filled = [grid for grid in nearest if 2 * width * height > grid[0] * grid[1] * tile_area]
        return filled[-1] if filled else nearest[0]


def _is_original(config: dict[str, Any]) -> bool:
    return "llm_config" in config
