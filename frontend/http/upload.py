"""Streams a multipart form's file to disk."""

import os
import shutil
from pathlib import Path
from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from ..apis.json_limits import MIB
from ..batches.disk import DiskThread
from ..batches.errors import DiskFull
from ..batches.folder import storage_errors_explained
from ..errors import InvalidValue, RequestTooLarge
from .transfer import Transfer

MAX_FILE_BYTES = 16 << 30
MAX_FORM_BYTES = 1 << 16  # of all that is not the file
WRITE_BYTES = 2 * MIB  # handing each small chunk to the thread would cost more than writing it
SPARE_DISK_BYTES = 64 * MIB  # left for the database and for running jobs
USAGE = "Send a multipart form, such as curl -F purpose=batch -F file=@requests.jsonl."


class Upload:
    """Its file is at `path` until `discard`, unless it is moved away before."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.filename = ""
        self.size = 0
        self.fields: dict[str, bytes] = {}
        self._thread = DiskThread()
        self._file: BinaryIO | None = None
        self._header = bytearray()
        self._part: str | None = None
        self._form_bytes = 0
        self._complete = False

    async def receive(self, content_type: str, body: Transfer) -> None:
        _check_size(body.length - MAX_FORM_BYTES)
        try:
            parser = self._parser(content_type)
            with storage_errors_explained():
                await self._thread.run(self._check_room, body.length)
                await self._feed(parser, body)
                await self._thread.run(self._finish)
        except FormParserError as error:
            raise InvalidValue(f"The form cannot be read: {error}. {USAGE}") from None

    async def discard(self) -> None:
        def remove() -> None:
            self.path.unlink(missing_ok=True)
            if self._file:
                self._file.close()

        with storage_errors_explained():
            await self._thread.close(remove)

    async def _feed(self, parser: MultipartParser, body: Transfer) -> None:
        gathered = bytearray()
        async for chunk in body.chunks():
            gathered += chunk
            if len(gathered) >= WRITE_BYTES:
                await self._thread.run(parser.write, bytes(gathered))
                gathered.clear()
            _check_size(body.received - MAX_FORM_BYTES)
        await self._thread.run(parser.write, bytes(gathered))

    def _parser(self, content_type: str) -> MultipartParser:
        kind, options = parse_options_header(content_type)
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise InvalidValue(USAGE)
        return MultipartParser(
            options[b"boundary"],
            {
                "on_header_field": self._on_header_text,
                "on_header_value": self._on_header_text,
                "on_header_end": self._on_header_end,
                "on_part_data": self._on_data,
                "on_part_end": lambda: setattr(self, "_part", None),
                "on_end": lambda: setattr(self, "_complete", True),
            },
        )

    def _on_header_text(self, data: bytes, start: int, end: int) -> None:
        self._count_form_bytes(end - start)
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        header, self._header = bytes(self._header), bytearray()
        if not header.lower().startswith(b"content-disposition"):
            return
        _, options = parse_options_header(header)
        self._part = options.get(b"name", b"").decode(errors="replace")
        if self._part != "file":
            self.fields[self._part] = b""
        elif self._file:
            raise InvalidValue("The form has two files. Send one at a time.", "file")
        else:
            self.filename = options.get(b"filename", b"upload").decode(errors="replace")
            self._file = self.path.open("xb")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._part is None:
            raise InvalidValue(f"A part of the form has no name. {USAGE}")
        if self._part == "file" and self._file:
            self.size += self._file.write(memoryview(data)[start:end])
            _check_size(self.size)
        else:
            self._count_form_bytes(end - start)
            self.fields[self._part] += data[start:end]

    def _count_form_bytes(self, count: int) -> None:
        self._form_bytes += count
        if self._form_bytes > MAX_FORM_BYTES:
            raise RequestTooLarge(
                f"The form has over {MAX_FORM_BYTES} bytes outside the field `file`. {USAGE}"
            )

    def _check_room(self, length: int) -> None:
        free = max(shutil.disk_usage(self.path.parent).free - SPARE_DISK_BYTES, 0)
        if length > free:
            raise DiskFull(
                f"The upload has {length} bytes, and the server's disk has room for {free}. "
                "Delete files, or move --data-dir elsewhere."
            )

    def _finish(self) -> None:
        if not self._complete:
            raise InvalidValue(f"The form was cut off, after {self.size} bytes of file. {USAGE}")
        if not self._file:
            raise InvalidValue(f"The form has no field `file`. {USAGE}", "file")
        self._file.flush()
        os.fsync(self._file.fileno())


def _check_size(count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise RequestTooLarge(
            f"The file has at least {count} bytes, and the limit is {MAX_FILE_BYTES}. Split it."
        )
