"""Any other model: its own processor, run by transformers. A whole image is one encoder item."""

# Its conventions come from a probe, so they are fields here and constants in other families.
# pyright: reportIncompatibleVariableOverride=false, reportIncompatibleMethodOverride=false

import math
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from blake3 import blake3
from msgspec import Struct
from msgspec.structs import asdict, replace
from PIL import Image

from ...engine import hf_processor
from ...engine.config import Count
from ...engine.protocol import EncoderItem
from ...engine.specs import ModelSpec
from ...engine.specs.hf import ProcessorSpec
from ..errors import InvalidImage
from .base import Preprocessor
from .layout import ItemShape, Layout
from .part_settings import PartSettings
from .resize import resize
from .settings import read_overrides

LOW_DETAIL_PIXELS = 512 * 512
MAX_RESIZED_PIXELS = 1 << 24  # to which a part may ask to be enlarged
NO_PIXELS = np.empty((0, 0, 0, 3), np.uint8)


class Overrides(Struct):
    """The processor's own settings are for the operator alone, since nothing bounds their cost."""

    max_pixels: Count | None = None


class HfPreprocessor(Preprocessor, frozen=True, kw_only=True):
    imports_torch: ClassVar[bool] = True

    placeholder: str = ""
    image_text: str = ""
    image_caption: tuple[str, str] = ("", "")
    frame: tuple[str, str] = ("", "")
    adds_start: bool = True
    needs_bos: bool = False
    control_tokens: str = ""
    max_images: int | None = None
    sample: tuple[str, tuple[int, ...]] = ("", ())
    template: str | None = None

    processor: ProcessorSpec
    patches_per_token: int
    max_tokens: int
    max_pixels: int | None = None  # a larger image is scaled down before the processor sees it

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> Self:
        assert spec.hf and spec.hf.processor and spec.hf.prompts and spec.vision
        return cls(
            **asdict(spec.hf.prompts),
            placeholder=spec.hf.processor.placeholder,
            needs_bos=spec.hf.prompts.adds_start,
            processor=spec.hf.processor,
            patches_per_token=spec.vision.merge_size**2,
            max_tokens=spec.vision.max_item_tokens,
        )

    def chat_template(self, config: dict[str, Any], model_name: str = "") -> str | None:
        return self.template

    def configure(self, kwargs: dict[str, Any]) -> Self:
        own = msgspec.json.decode(self.processor.settings)
        others = {name: value for name, value in kwargs.items() if own.get(name, ...) != value}
        return replace(self, **read_overrides(others, Overrides))

    def limited_to(self, patches: int) -> Self:
        return replace(self, max_tokens=patches // self.patches_per_token)

    def with_image_settings(self, part: PartSettings) -> Self:
        if part.min_pixels or part.min_dynamic_patch or part.max_dynamic_patch:
            raise ValueError("this model takes only max_pixels, a resized size, and detail")
        return replace(self, max_pixels=int(part.max_pixels or 0) or self.max_pixels)

    def low_detail(self) -> Self:
        return replace(
            self, max_pixels=min(self.max_pixels or LOW_DETAIL_PIXELS, LOW_DETAIL_PIXELS)
        )

    def warm_up(self) -> None:
        hf_processor.load_processor(self.processor.folder)

    def layout(self, width: int, height: int) -> Layout:
        """Only the processor knows, so this runs it on a blank image."""
        size = self.resized or (width, height)
        most = min(self.max_pixels or math.inf, max(width * height, MAX_RESIZED_PIXELS))
        size = hf_processor.scaled(size, min(math.sqrt(most / math.prod(size)), 1))
        try:
            blank = hf_processor.process_blank(self.processor, size, self.max_tokens)
        except hf_processor.UnprocessableImage as error:
            raise InvalidImage(
                f"The model's processor refuses an image of {width} x {height} pixels: {error}. "
                "Crop or resize it."
            ) from None
        return self._layout_of(blank)

    def encoder_items(self, image: Image.Image, layout: Layout, key: bytes) -> list[EncoderItem]:
        image = resize(image, layout.size, Image.Resampling.BICUBIC)
        processed = hf_processor.process(self.processor, image)
        if self._layout_of(processed) != layout:
            raise InvalidImage(
                "The model's processor lays this image out by its content, which is unsupported."
            )
        hasher = blake3(key)
        for name, array in processed.inputs.items():
            hasher.update(msgspec.msgpack.encode([name, array.shape, array.dtype.str]))
            hasher.update(array.ravel().view(np.uint8).data)
        (shape,) = layout.items
        digest = hasher.digest()
        return [EncoderItem(digest, NO_PIXELS, shape.patches, shape.tokens, processed.inputs)]

    def _layout_of(self, image: hf_processor.ProcessedImage) -> Layout:
        tokens, span, (width, height) = image.tokens, image.span, image.size
        item = ItemShape(
            1, height, width, len(span) * self.patches_per_token, len(span), image.grid
        )
        return Layout(
            image.size,
            (item,),
            text="",
            caption=self.image_caption,
            token_ids=tuple(image.ids[tokens.start : tokens.stop]),
            span_start=span.start - tokens.start,
            input_bytes=sum(array.nbytes for array in image.inputs.values()),
        )
