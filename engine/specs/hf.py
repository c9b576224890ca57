"""What is known of a model that runs on transformers' own code. A probe finds it all out."""

from typing import Any

from msgspec import Struct

FAMILY = "transformers"


class ProcessorSpec(Struct, frozen=True, kw_only=True):
    """How to call the checkpoint's processor on one image, and how to read its answer."""

    folder: str
    settings: bytes  # its keyword arguments, as JSON
    placeholder: str
    nested: bool  # whether it takes a list of images for each prompt
    sample_size: tuple[int, int]  # of an image that takes few tokens, for trial runs
    margins: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())  # the ids around the image's own
    filled_ids: frozenset[int] = frozenset()  # the tokens whose embeddings an image changes


class PromptSpec(Struct, frozen=True, kw_only=True):
    """What the processor does to a prompt's text. See `PromptConventions` for the fields."""

    image_text: str
    image_caption: tuple[str, str]
    frame: tuple[str, str]
    adds_start: bool
    control_tokens: str
    template: str | None  # for a checkpoint that has none
    max_images: int | None = None
    sample: tuple[str, tuple[int, ...]] = ("", ())  # a prompt, and the ids that it must get


class HfSpec(Struct, frozen=True, kw_only=True):
    overrides: dict[str, Any]  # of config.json
    position_axes: int = 1
    first_position: int = 0
    top_k: int = 0  # of its routed experts
    processor: ProcessorSpec | None = None
    prompts: PromptSpec | None = None
