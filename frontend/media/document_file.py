"""Hands a document to media processes without copying it for each page."""

import io
import os
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from msgspec import Struct

from ...engine.protocol import Shared
from ..errors import InvalidImage


class DocumentFile(Struct, frozen=True, array_like=True, eq=False):
    """Either bytes, which reach each process once, or a local file, which is read in place."""

    is_pdf: bool
    data: Shared[np.ndarray] | None = None
    path: bytes = b""
    version: bytes = b""  # changes whenever the local file does

    @classmethod
    def local(cls, path: Path, is_pdf: bool) -> Self:
        return cls(is_pdf, None, os.fsencode(path), _version(path.stat()))

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self.data.value.nbytes if self.data else 0

    def open(self) -> BinaryIO:
        if self.data:
            return io.BufferedReader(_BufferFile(self.data.value.data))
        try:
            if _version(os.stat(self.path)) == self.version:  # noqa: PTH116
                return open(self.path, "rb")  # noqa: PTH123
        except FileNotFoundError:
            pass
        raise InvalidImage("The file changed or was deleted while it was in use. Send it again.")


class _BufferFile(io.RawIOBase):
    """BytesIO would copy the buffer."""

    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max((0, self._position, len(self._buffer))[whence] + offset, 0)
        return self._position

    def readinto(self, target: memoryview) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        piece = self._buffer[self._position : self._position + len(target)]
        target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)


def _version(status: os.stat_result) -> bytes:
    return b"%d %d %d %d" % (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
