"""Validates one part of a message's content, in any of the spellings that clients use."""

from dataclasses import replace
from typing import Any

import msgspec

from ..chat_messages import MediaPart, Part
from ..errors import InvalidValue, RequestTooLarge, UnsupportedParameter
from ..families import PartSettings
from ..media import ImageSource
from ..media.limits import Kind
from ..media.pages import ALL_PAGES, MAX_RANGES, PageRanges, parse_pages
from ..media.sources import StoredFile
from ..params.validation import check_text, log_ignored, without_numpy, wrong_type

# By a part's type, the keys that may hold its value.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
IMAGE_PARTS = ("image_url", "input_image", "image", "image_pil", "image_data")
IMAGE_KEYS = ("image_url", "image", "image_pil", "image_data", "url", "path", "data")
FILE_PARTS = ("file", "input_file")
FILE_KEYS = ("file", "file_data", "file_url", "url", "path")
VIDEO_PARTS = ("video_url", "video")
VIDEO_KEYS = (*VIDEO_PARTS, "url", "path")
INNER_KEYS = ("url", "data", "file_data", "file_url")
UNSUPPORTED_PARTS = (
    *("audio", "audio_url", "input_audio", "time_series_url"),
    *("audio_embeds", "image_embeds", "prompt_embeds", "video_embeds"),
    *("thinking", "tool_reference"),
)
# Caching is automatic and goes by content, as does the recognition of a file's format.
HARMLESS_KEYS = {"type", "uuid", "cache_control", "prompt_cache_breakpoint"}
HARMLESS_KEYS |= {"annotations", "logprobs", "format", "mime_type", "filename"}
SETTINGS = frozenset(PartSettings.__struct_fields__)
ZERO_IS_UNSET = ("fps", "max_pixels")
MAX_KEYS = 1024


def read_part(part: Any, param: str) -> Part:
    if isinstance(part, str):
        return check_text(part, param)
    if not isinstance(part, dict):
        raise wrong_type(param, "an object with a type", part)
    keys = ("text", *IMAGE_PARTS, *FILE_PARTS, *VIDEO_PARTS, *UNSUPPORTED_PARTS)
    kind = part.get("type") or next((key for key in keys if part.get(key) is not None), None)
    if isinstance(kind, str) and kind in TEXT_PARTS:
        fields = _fields(part, param)
        log_ignored("part", fields.keys() - HARMLESS_KEYS - {TEXT_PARTS[kind]})
        return check_text(part.get(TEXT_PARTS[kind]), param)
    if kind in IMAGE_PARTS:
        return _media(part, IMAGE_KEYS, "image", param)
    if kind in FILE_PARTS:
        return _media(part, FILE_KEYS, "image", param)
    if kind in VIDEO_PARTS:
        return _media(part, VIDEO_KEYS, "video", param)
    if kind in UNSUPPORTED_PARTS:
        raise UnsupportedParameter(
            f"{param} has the type {kind}, which is not supported. "
            "Send text, images, PDFs or video.",
            param,
        )
    raise InvalidValue(f"The type of {param} must be text, image_url, file or video_url.", param)


def read_media(
    source: Any, param: str, settings: PartSettings | None = None, kind: Kind = "image"
) -> MediaPart:
    if isinstance(source, bytearray | memoryview):
        source = bytes(source)
    if not isinstance(source, ImageSource | StoredFile):
        form = f'{{"{kind}_url": {{"url": URL}}}}'
        raise InvalidValue(f"{param} must hold one {kind}: {form}.", param)
    return MediaPart(source, param, settings, kind)


def _media(part: dict[str, Any], keys: tuple[str, ...], kind: Kind, param: str) -> MediaPart:
    """A setting may be on the part or beside its URL, where it has the last word."""
    fields = _fields(part, param)
    source = next((fields[key] for key in keys if key in fields), None)
    if isinstance(source, dict):
        fields |= _fields(source, param)
        source = next((source[key] for key in INNER_KEYS if source.get(key) is not None), None)
    file_id = fields.pop("file_id", None)
    if source is None and file_id is not None:
        source = StoredFile(check_text(file_id, f"{param}.file_id"))
    if source is None and "uuid" in fields:
        raise UnsupportedParameter(
            f"{param} has only a uuid, which is not supported. Send the {kind} itself.", param
        )
    if source is None and keys is FILE_KEYS:
        raise InvalidValue(f'{param} must hold one file: {{"file": {{"file_data": URL}}}}.', param)
    pages = _pages(fields.pop("pages", None), kind, param)
    if fields.pop("use_audio_in_video", False):
        raise UnsupportedParameter(
            f"{param} sets use_audio_in_video, but sound is not supported. Leave it out.", param
        )
    log_ignored("part", fields.keys() - HARMLESS_KEYS - SETTINGS - {*keys, *INNER_KEYS})
    return replace(read_media(source, param, _settings(fields, param), kind), pages=pages)


def _pages(given: Any, kind: Kind, param: str) -> PageRanges:
    if given is None:
        return ALL_PAGES
    if kind == "video":
        raise InvalidValue(f"{param} is a video, which has no pages. Leave them out.", param)
    pieces = given if isinstance(given, list | tuple | range) else [given]
    if not all(isinstance(piece, str | int) for piece in pieces[:MAX_KEYS]):
        raise wrong_type(f"{param}.pages", 'a string such as "1-3,7"', given)
    try:
        return parse_pages(",".join(map(str, pieces[: MAX_RANGES + 1])))
    except ValueError as error:
        raise InvalidValue(f"Invalid pages in {param}: {error}.", param) from None


def _fields(part: dict[str, Any], param: str) -> dict[str, Any]:
    """Those that are not null."""
    if len(part) > MAX_KEYS:
        raise RequestTooLarge(f"{param} has more than {MAX_KEYS} fields. Send fewer.", param)
    return {name: value for name, value in part.items() if value is not None}


def _settings(fields: dict[str, Any], param: str) -> PartSettings | None:
    given = {name: without_numpy(fields[name], 0) for name in SETTINGS.intersection(fields)}
    given = {
        name: value for name, value in given.items() if value != 0 or name not in ZERO_IS_UNSET
    }
    try:
        return msgspec.convert(given, PartSettings, strict=False) if given else None
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        name = place.strip("`$.") or "setting"
        raise InvalidValue(f"Invalid {name} in {param}: {problem:.200}.", param) from None
