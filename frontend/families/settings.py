"""Reads preprocessing settings from a checkpoint's files and from mm_processor_kwargs."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from ...engine.checkpoint import Checkpoint
from ...engine.errors import StartupError

MAX_SAMPLED_FRAMES = 768

FrameCount = Annotated[int, Meta(ge=1, le=MAX_SAMPLED_FRAMES)]
FrameRate = Annotated[float, Meta(gt=0, le=1000)]
Settings = TypeVar("Settings", bound=Struct)


def read_settings(values: dict[str, Any], kind: type[Settings], file: Path) -> Settings:
    """Validates a checkpoint's settings from `file`. A null takes the default."""
    try:
        return msgspec.convert({k: v for k, v in values.items() if v is not None}, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{file} has a bad value: {error}.") from None


def read_overrides(kwargs: dict[str, Any], kind: type[Struct]) -> dict[str, Any]:
    """The mm_processor_kwargs that are set, checked against the fields of `kind`."""
    known = kind.__struct_fields__
    for name in kwargs.keys() - known:
        raise ValueError(f"{name!r:.80} is unknown. This model takes {', '.join(known)}")
    try:
        overrides = msgspec.structs.asdict(msgspec.convert(kwargs, kind, strict=False))
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`$.", "`")) from None
    return {name: value for name, value in overrides.items() if value is not None}


def check_order(name: str, least: int, bound: str, most: int) -> None:
    if least > most:
        raise ValueError(f"{name} is above {bound}, which is {most}. Lower it")


def settings_file(checkpoint: Checkpoint) -> Path:
    """The file that `Checkpoint.image_settings` reads, for error messages."""
    nested = checkpoint.read_json("processor_config.json").get("image_processor")
    return checkpoint.path("processor_config.json" if nested else "preprocessor_config.json")


def video_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The video processor's settings; empty if it has none of its own."""
    nested = checkpoint.read_json("processor_config.json").get("video_processor")
    return nested or checkpoint.read_json("video_preprocessor_config.json")
