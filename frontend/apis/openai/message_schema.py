"""A message in OpenAI's own form, for /openapi.json only. The prompt builder accepts more."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from .responses import FunctionCall


class ImageUrl(Struct):
    url: str
    detail: Literal["auto", "low", "medium", "high", "original"] | UnsetType = UNSET
    min_pixels: int | None = None
    max_pixels: int | None = None
    max_dynamic_patch: int | None = None


class VideoUrl(Struct):
    url: str
    min_pixels: int | None = None
    max_pixels: int | None = None
    fps: float | None = None


class TextPart(Struct, tag="text"):
    text: str


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl | str


class VideoPart(Struct, tag="video_url"):
    video_url: VideoUrl


class FileContent(Struct):
    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None
    pages: str | None = None


class FilePart(Struct, tag="file"):
    file: FileContent


class PastToolCall(Struct):
    function: FunctionCall
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart | FilePart | VideoPart] | None = None
    tool_calls: list[PastToolCall] | UnsetType = UNSET
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
