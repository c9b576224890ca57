"""The messages between the frontend and a decoder process."""

import numpy as np

from ...engine.protocol import EncoderItem, Message
from ..families import Clip, Size
from .limits import Kind


class ReadHeader(Message, frozen=True):
    file: np.ndarray
    kind: Kind


class Decode(Message, frozen=True):
    file: np.ndarray
    header: Size | Clip  # as ReadHeader found it
    family: str
    settings: bytes  # the family's Preprocessor, in MessagePack

    @property
    def kind(self) -> Kind:
        return "video" if isinstance(self.header, Clip) else "image"


class Ack(Message, frozen=True):
    """Sent on starting and on taking a job, so that no image is blamed for an earlier death."""


class Header(Message, frozen=True):
    header: Size | Clip


class Decoded(Message, frozen=True):
    items: list[EncoderItem]


class Refused(Message, frozen=True):
    reason: str


Job = ReadHeader | Decode
Reply = Ack | Header | Decoded | Refused
