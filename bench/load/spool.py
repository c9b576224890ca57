"""A run's request bodies, prepared before timing starts and kept on disk."""

import os
import re
import tempfile
from collections.abc import Callable
from typing import NamedTuple, Self

import msgspec
from blake3 import blake3

from ...engine.errors import VergenceError
from ..client import Json, route_of
from ..workloads import TAG_DIGITS

MAX_BYTES = 4 << 30
SALTED_PARTS = re.compile(rb'data:image/[^"]*|(?<=")\d{%d}\. ' % TAG_DIGITS)


class SpooledRequest(NamedTuple):
    route: str
    offset: int
    size: int
    forced_tokens: int | None  # the expected output length, if `ignore_eos` is set


class Spool:
    def __init__(self, adapt: Callable[[Json], Json], source: str = "") -> None:
        """`adapt` fits a body to the target server. `source` is a digest of the user's files."""
        self.conversations: list[list[SpooledRequest]] = []
        self._adapt = adapt
        self._hash = blake3(source.encode())
        self._file = tempfile.TemporaryFile(prefix="vergence-bench-")  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def digest(self) -> str:
        """Identifies the requests, independently of the salt and the server."""
        return self._hash.hexdigest(8)

    def add(self, conversation: list[Json]) -> None:
        self.conversations.append([self._write(body) for body in conversation])

    def read(self, entry: SpooledRequest) -> bytes:
        return os.pread(self._file.fileno(), entry.size, entry.offset)

    def _write(self, body: Json) -> SpooledRequest:
        self._hash.update(SALTED_PARTS.sub(b"", msgspec.json.encode(body)))
        body = self._adapt(body)
        data, offset = msgspec.json.encode(body), self._file.tell()
        if offset + len(data) > MAX_BYTES:
            raise VergenceError(
                f"The bodies of this run pass {MAX_BYTES >> 30} GiB after "
                f"{len(self.conversations)} conversations. Lower --requests or --duration."
            )
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise VergenceError(
                f"Cannot keep the bodies in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from None
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        forced = limit if body.get("ignore_eos") and isinstance(limit, int) else None
        return SpooledRequest(route_of(body), offset, len(data), forced)
