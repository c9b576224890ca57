"""The messages between the frontend and a media process."""

import msgspec
import numpy as np

from ...engine.protocol import EncoderItem, Message
from ..families import FAMILIES, Layout, Preprocessor, Size, VideoHeader
from .document_file import DocumentFile
from .limits import Kind
from .pages import Page, PageRanges


class Prepare(Message, frozen=True):
    """A process's first message: the preprocessor to warm up, if there is one."""

    family: str = ""
    settings: bytes = b""


class LayOut(Message, frozen=True):
    size: Size
    family: str
    settings: bytes

    kind = "image"


class ReadHeader(Message, frozen=True):
    file: np.ndarray
    kind: Kind


class Decode(Message, frozen=True):
    file: np.ndarray
    header: Size | VideoHeader  # as ReadHeader found it
    family: str
    settings: bytes  # the family's Preprocessor, in MessagePack
    layout: Layout | None = None  # the frontend's, which may have been costly to find

    @property
    def kind(self) -> Kind:
        return "video" if isinstance(self.header, VideoHeader) else "image"


class ReadPages(Message, frozen=True):
    file: DocumentFile
    dpi: int
    ranges: PageRanges
    most: int  # if the ranges hold more pages, they are only counted

    kind = "document"


class DecodePage(Message, frozen=True):
    file: DocumentFile
    dpi: int
    page: Page  # as ReadPages found it
    family: str
    settings: bytes
    layout: Layout | None = None

    kind = "document"


class Ack(Message, frozen=True):
    """Sent at start-up and on receiving a job, so that no image is blamed for an earlier crash."""


class Header(Message, frozen=True):
    header: Size | VideoHeader


class LaidOut(Message, frozen=True):
    layout: Layout


class Pages(Message, frozen=True):
    count: int
    pages: list[Page]


class Decoded(Message, frozen=True):
    items: list[EncoderItem]
    text_layer: str = ""  # of a PDF's page


class Refused(Message, frozen=True):
    reason: str


Job = ReadHeader | LayOut | Decode | ReadPages | DecodePage
Reply = Ack | Header | LaidOut | Pages | Decoded | Refused


def packed(preprocessor: Preprocessor) -> tuple[str, bytes]:
    """A job's `family` and `settings`."""
    family = next(name for name, kind in FAMILIES.items() if kind is type(preprocessor))
    return family, msgspec.msgpack.encode(preprocessor)


def unpacked(job: Prepare | LayOut | Decode | DecodePage) -> Preprocessor:
    return msgspec.msgpack.decode(job.settings, type=FAMILIES[job.family])
