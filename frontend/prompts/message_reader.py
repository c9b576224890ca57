"""Validates OpenAI-style messages, and normalizes their many variants to typed ones."""

from typing import Any

from ..chat_messages import MediaPart, Message, Part
from ..errors import InvalidValue, RequestTooLarge, UnsupportedParameter
from ..media import ImageSource
from ..media.limits import Kind
from ..params.validation import check_text, log_ignored, wrong_type

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content")
UNSUPPORTED_FIELDS = ("audio", "function_call")
KNOWN_FIELDS = {"role", "content", "refusal", "tool_calls", *TEXT_FIELDS, *UNSUPPORTED_FIELDS}
# By a part's type, the keys that may hold its value.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
IMAGE_PARTS = ("image_url", "input_image", "image", "image_pil")
IMAGE_KEYS = ("image_url", "image", "image_pil", "url", "path")
VIDEO_PARTS = ("video_url", "video")
VIDEO_KEYS = (*VIDEO_PARTS, "url", "path")
UNSUPPORTED_PARTS = ("input_audio", "audio_url", "file", "image_embeds")
DETAILS = ("auto", "low", "high", "original")

MAX_PIECES = 200_000  # messages, parts and the values in tool calls together
MAX_NESTING = 128


def read_media(source: Any, param: str, detail: Any = None, kind: Kind = "image") -> MediaPart:
    if isinstance(source, bytearray | memoryview):
        source = bytes(source)
    if not isinstance(source, ImageSource):
        form = f'{{"{kind}_url": {{"url": URL}}}}'
        raise InvalidValue(f"{param} must hold one {kind}: {form}.", param)
    if detail is not None and detail not in DETAILS:
        raise InvalidValue(f"The detail of {param} must be one of {', '.join(DETAILS)}.", param)
    return MediaPart(source, param, detail == "low", kind)


class MessageReader:
    """Reads one request. It refuses more messages, parts and values than any context holds."""

    def __init__(self) -> None:
        self._pieces = 0

    def read(self, messages: Any) -> list[Message]:
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidValue("messages must be a list of at least one message.", "messages")
        self._count(len(messages), "messages")
        return [self._message(message, f"messages[{i}]") for i, message in enumerate(messages)]

    def check_json(self, value: Any, param: str, depth: int = 0) -> None:
        if depth > MAX_NESTING:
            raise InvalidValue(f"{param} is nested more than {MAX_NESTING} deep.", param)
        if isinstance(value, dict | list | tuple):
            self._count(len(value), param)
            for item in [*value, *value.values()] if isinstance(value, dict) else value:
                self.check_json(item, param, depth + 1)
        elif isinstance(value, str):
            check_text(value, param)
        elif not isinstance(value, int | float | None):
            raise wrong_type(param, "plain JSON", value)

    def _message(self, message: Any, param: str) -> Message:
        if not isinstance(message, dict):
            raise wrong_type(param, "an object with a role and content", message)
        role = message.get("role")
        if not isinstance(role, str) or role not in ROLES:
            raise InvalidValue(f"{param}.role must be one of {', '.join(ROLES)}.", f"{param}.role")
        for name in UNSUPPORTED_FIELDS:
            if message.get(name) is not None:
                raise UnsupportedParameter(
                    f"{param}.{name} is not supported. Leave it out.", f"{param}.{name}"
                )
        if not message.keys() <= KNOWN_FIELDS:
            self._count(len(message), param)
            log_ignored("message", message.keys() - KNOWN_FIELDS)
        parts = self._content(message.get("content"), f"{param}.content")
        if message.get("refusal") is not None:
            parts.append(check_text(message["refusal"], f"{param}.refusal"))
        fields: dict[str, Any] = {
            name: check_text(message[name], f"{param}.{name}")
            for name in TEXT_FIELDS
            if message.get(name) is not None
        }
        if (calls := message.get("tool_calls")) not in (None, []):
            if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
                raise wrong_type(f"{param}.tool_calls", "a list of objects", calls)
            self.check_json(calls, f"{param}.tool_calls")
            fields["tool_calls"] = calls
        return Message(ROLES[role], tuple(part for part in parts if part != ""), param, fields)

    def _content(self, content: Any, param: str) -> list[Part]:
        if content is None:
            return []
        if isinstance(content, str):
            return [check_text(content, param)]
        if not isinstance(content, list | tuple):
            raise wrong_type(param, "a string or a list of parts", content)
        self._count(len(content), param)
        return [_part(part, f"{param}[{i}]") for i, part in enumerate(content)]

    def _count(self, pieces: int, param: str) -> None:
        self._pieces += pieces
        if self._pieces > MAX_PIECES:
            raise RequestTooLarge(
                f"The request has more than {MAX_PIECES} messages, parts and values. Send fewer.",
                param,
            )


def _part(part: Any, param: str) -> Part:
    if isinstance(part, str):
        return check_text(part, param)
    if not isinstance(part, dict):
        raise wrong_type(param, "an object with a type", part)
    keys = ("text", *IMAGE_PARTS, *VIDEO_PARTS)
    kind = part.get("type") or next((key for key in keys if key in part), None)
    if isinstance(kind, str) and kind in TEXT_PARTS:
        return check_text(part.get(TEXT_PARTS[kind]), param)
    if kind in IMAGE_PARTS:
        return _media(part, IMAGE_KEYS, "image", param)
    if kind in VIDEO_PARTS:
        return _media(part, VIDEO_KEYS, "video", param)
    if kind in UNSUPPORTED_PARTS:
        raise UnsupportedParameter(
            f"{param} has the type {kind}, which is not supported. Send text, images or video.",
            param,
        )
    raise InvalidValue(f"The type of {param} must be text, image_url or video_url.", param)


def _media(part: dict[str, Any], keys: tuple[str, ...], kind: Kind, param: str) -> MediaPart:
    value = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(value, dict):
        return read_media(value.get("url"), param, value.get("detail", part.get("detail")), kind)
    return read_media(value, param, part.get("detail"), kind)
