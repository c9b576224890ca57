"""The lines of a batch file, and the requests that they hold."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, BinaryIO, NamedTuple

import msgspec

from ..apis.json_limits import MAX_BODY_BYTES, MIB, JsonLimiter
from ..apis.routes import CHAT_PATH, EMBEDDINGS_PATH, MESSAGES_PATH, RESPONSES_PATH, TEXT_PATH
from ..errors import InvalidValue, RequestTooLarge, UnsupportedParameter
from ..params.validation import convert

ENDPOINTS = (CHAT_PATH, TEXT_PATH, RESPONSES_PATH, MESSAGES_PATH, EMBEDDINGS_PATH)
MAX_LINE_BYTES = MAX_BODY_BYTES
MEDIA_TYPE = re.compile("image|video|file|document")

CustomId = str | int


class Line(NamedTuple):
    number: int  # from 1, counting blank lines too, as an editor does
    offset: int
    text: bytes | None  # None if it is too long to hold


class Request(NamedTuple):
    url: str
    body: dict[str, Any]
    size: int  # of its line, in bytes

    def take_body(self) -> dict[str, Any]:
        """Leaves this one empty, so that its images are freed as soon as the taker is done."""
        body = self.body.copy()
        self.body.clear()
        return body

    def media_parts(self) -> Iterator[dict[str, Any]]:
        """In any dialect. The body is not validated yet, and may be any shape."""
        return _media_in(self.body.get("messages") or self.body.get("input"))


class _Named(msgspec.Struct):
    custom_id: Annotated[str, msgspec.Meta(min_length=1, max_length=1024)] | int


class _Addressed(msgspec.Struct):
    body: dict[str, Any]
    url: str | None = None
    method: str | None = None


def read_lines(file: BinaryIO) -> Iterator[Line]:
    offset = number = 0
    while raw := file.readline(MAX_LINE_BYTES + 1):
        number += 1
        text = _trim(raw)
        if text is None:
            while raw and not raw.endswith(b"\n"):
                raw = file.readline(MIB)
        yield Line(number, offset, text)
        offset = file.tell()


def read_line_at(file: BinaryIO, number: int, offset: int) -> Line:
    file.seek(offset)
    return Line(number, offset, _trim(file.readline(MAX_LINE_BYTES + 1)))


def decode(line: Line) -> tuple[CustomId, dict[str, Any]]:
    """The line's custom_id, and all of its fields."""
    if line.text is None:
        raise RequestTooLarge(
            f"The line is longer than {MAX_LINE_BYTES // MIB} MiB. "
            "Write one request on each line, with smaller images or their URLs."
        )
    limiter = JsonLimiter()
    for start in range(0, len(line.text), MIB):
        limiter.feed(line.text[start : start + MIB])
    try:
        fields = msgspec.json.decode(line.text)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidValue(
            f"The line is not valid JSON in UTF-8: {error}. Write one whole request on each line."
        ) from None
    if not isinstance(fields, dict):
        raise InvalidValue("The line is not a JSON object. Write one request on each line.")
    return convert(fields, _Named).custom_id, fields


def parse(line: Line, endpoints: Sequence[str]) -> Request:
    """A line without a url goes to the first of the endpoints."""
    fields = convert(decode(line)[1], _Addressed)
    url = fields.url or endpoints[0]
    if url not in endpoints:
        raise InvalidValue(f"The url is {url!r:.200}. Use {' or '.join(endpoints)}.", "url")
    if (fields.method or "POST").upper() != "POST":
        raise InvalidValue(f"The method is {fields.method!r:.200}. Use POST.", "method")
    if fields.body.get("stream"):
        raise UnsupportedParameter("A batch cannot stream. Leave stream out.", "stream")
    return Request(url, fields.body, len(line.text or b""))


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _media_in(items: object) -> Iterator[dict[str, Any]]:
    for item in as_list(items):
        if not isinstance(item, dict):
            yield from _media_in(item)  # it may be a conversation
        elif "content" in item or "output" in item:  # a message, or a tool's result
            yield from _media_in(item.get("content") or item.get("output"))
        elif MEDIA_TYPE.search(str(item.get("type") or "image")):
            yield item


def _trim(raw: bytes) -> bytes | None:
    # Any line may have a byte order mark, since files get concatenated.
    return raw.removeprefix(codecs.BOM_UTF8).strip() if len(raw) <= MAX_LINE_BYTES else None
