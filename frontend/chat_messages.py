"""Typed chat messages: the one form that templates, truncation and tool formats work on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .families import PartSettings
from .media import ImageSource
from .media.limits import Kind
from .media.pages import ALL_PAGES, PageRanges
from .media.sources import StoredFile


@dataclass(frozen=True, eq=False)
class MediaPart:
    source: ImageSource | StoredFile
    param: str  # its place in the request, for errors
    settings: PartSettings | None = None
    kind: Kind = "image"
    pages: PageRanges = ALL_PAGES  # if it is a document


Part = str | MediaPart


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    param: str
    fields: dict[str, Any] = field(default_factory=dict)  # passed on to the template
    typed_placeholders: bool = False  # whether its text said where its images go
    is_prefix: bool = False  # whether the answer continues it, if it is the last

    @property
    def media(self) -> list[MediaPart]:
        return [part for part in self.parts if isinstance(part, MediaPart)]

    def texts(self) -> Iterator[str]:
        yield from (part for part in self.parts if isinstance(part, str))
        yield from strings_in(self.fields)


def media_in(messages: list[Message], kind: Kind | None = None) -> list[MediaPart]:
    return [part for message in messages for part in message.media if kind in (None, part.kind)]


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from strings_in(item)
