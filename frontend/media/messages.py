"""The messages between the frontend and a media process."""

import numpy as np

from ...engine.protocol import EncoderItem, Message
from ..families import Size, VideoHeader
from .document_file import DocumentFile
from .limits import Kind
from .pages import Page, PageRanges


class ReadHeader(Message, frozen=True):
    file: np.ndarray
    kind: Kind


class Decode(Message, frozen=True):
    file: np.ndarray
    header: Size | VideoHeader  # as ReadHeader found it
    family: str
    settings: bytes  # the family's Preprocessor, in MessagePack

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

    kind = "document"


class Ack(Message, frozen=True):
    """Sent at start-up and on receiving a job, so that no image is blamed for an earlier crash."""


class Header(Message, frozen=True):
    header: Size | VideoHeader


class Pages(Message, frozen=True):
    count: int
    pages: list[Page]


class Decoded(Message, frozen=True):
    items: list[EncoderItem]
    text_layer: str = ""  # of a PDF's page


class Refused(Message, frozen=True):
    reason: str


Job = ReadHeader | Decode | ReadPages | DecodePage
Reply = Ack | Header | Pages | Decoded | Refused
