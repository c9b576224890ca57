"""The messages between the frontend and a media process."""

import numpy as np

from ...engine.protocol import EncoderItem, Message
from ..families import Size, VideoHeader
from .limits import Kind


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


class Ack(Message, frozen=True):
    """Sent at start-up and on receiving a job, so that no image is blamed for an earlier crash."""


class Header(Message, frozen=True):
    header: Size | VideoHeader


class Decoded(Message, frozen=True):
    items: list[EncoderItem]


class Refused(Message, frozen=True):
    reason: str


Job = ReadHeader | Decode
Reply = Ack | Header | Decoded | Refused
