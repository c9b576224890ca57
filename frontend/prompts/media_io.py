"""Translates vLLM's and LMDeploy's `media_io_kwargs` to the preprocessor's settings."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from ..errors import InvalidValue, UnsupportedParameter
from ..families.settings import MAX_SAMPLED_FRAMES
from ..params.validation import convert, wrong_type

PARAM = "media_io_kwargs"
HARMLESS = {("image", "rgba_background_color"): ([255] * 3, (255,) * 3)}


class VideoLimits(Struct):
    """Each is an upper limit, and -1 is none."""

    num_frames: Annotated[int, Meta(ge=-1)] | None = None
    fps: Annotated[float, Meta(ge=-1, le=1000)] | None = None


def frame_settings(media_io_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The mm_processor_kwargs that choose the same frames."""
    _refuse_unsupported(media_io_kwargs)
    try:
        video = convert(media_io_kwargs.get("video") or {}, VideoLimits)
    except InvalidValue as error:
        raise error.at(f"{PARAM}.video.{error.param}", prefix=f"In {PARAM}.video") from None
    settings: dict[str, Any] = {}
    if video.num_frames and video.num_frames > 0:
        count = min(video.num_frames, MAX_SAMPLED_FRAMES)
        settings = {"num_frames": count, "max_frames": count}
    if video.fps and video.fps > 0:
        settings |= {"num_frames": None, "fps": video.fps}
    return settings


def _refuse_unsupported(media_io_kwargs: dict[str, Any]) -> None:
    for kind, given in media_io_kwargs.items():
        if not isinstance(given, dict | None):
            raise wrong_type(f"{PARAM}.{kind!s:.64}", "an object", given)
        for name, value in (given or {}).items():
            honoured = kind == "video" and name in VideoLimits.__struct_fields__
            if not (honoured or value is None or value in HARMLESS.get((kind, name), ())):
                param = f"{PARAM}.{kind!s:.64}.{name!s:.64}"
                raise UnsupportedParameter(
                    f"{param} is not supported; only a video's num_frames and fps are. "
                    "Leave it out.",
                    param,
                )
