"""Which lines of a batch file still lack a result."""

import codecs
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from blake3 import blake3

from ..errors import InvalidValue, RequestError
from .errors import BatchError
from .lines import CustomId, Line, Request, decode, parse, read_line_at, read_lines

ID_PREFIX = "batch_req_"
WIDE_ENCODING_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

SCHEMA = """
CREATE TABLE entries (
    line INTEGER PRIMARY KEY,
    offset INTEGER NOT NULL,
    id TEXT NOT NULL UNIQUE,
    custom_id BLOB UNIQUE,  -- as JSON
    settled INTEGER NOT NULL DEFAULT 0
)
"""


class LedgerEntry(NamedTuple):
    line: int
    offset: int
    id: str  # of its result
    custom_id: CustomId | None  # None if the line has none of its own


class Ledger:
    """Rebuilt by every run, in a temporary database so that memory does not grow with the file.

    A result's id is a digest of the line that it answers. Results therefore need no other record
    to be matched with their lines, and an edited line is never taken for an answered one.
    """

    def __init__(self, source: Path, endpoints: Sequence[str], salt: str) -> None:
        if not source.is_file():
            raise BatchError(f"{source} is not a file. Name a batch file; a pipe cannot resume.")
        self.total = 0
        self._endpoints = endpoints
        self._salt = salt.encode()
        self._file = source.open("rb")
        self._database = sqlite3.connect("")
        self._database.execute(SCHEMA)

    def close(self) -> None:
        self._file.close()
        self._database.close()

    def scan(self) -> Iterator[None]:
        if self._file.peek().startswith(WIDE_ENCODING_MARKS):
            raise BatchError("The batch file is in UTF-16 or UTF-32. Save it as UTF-8.")
        opening = ending = b""
        for line in read_lines(self._file):
            if line.text != b"":
                self._enter(line)
            if line.text:
                opening, ending = opening or line.text[:2], line.text[-1:]
            yield
        if not self.total:
            raise BatchError("The batch file is empty. Write one JSON request on each line.")
        # In an array with a request on each line, the last has no comma, and so can be read.
        (readable,) = self._database.execute("SELECT count(custom_id) FROM entries").fetchone()
        if opening.startswith(b"[") and ending == b"]" and readable <= 1:
            raise _not_json_lines("is one JSON array", jq_filter="'.[]'")
        if opening == b"{" and not readable:
            raise _not_json_lines("spreads its JSON over several lines", jq_filter=".")

    def settle(self, result_id: str) -> bool:
        """Marks this result's line as done. False if there is none, or it was done already."""
        update = "UPDATE entries SET settled = 1 WHERE id = ? AND NOT settled"
        return self._database.execute(update, [result_id]).rowcount == 1

    def unsettled(self) -> Iterator[LedgerEntry]:
        query = "SELECT line, offset, id, custom_id FROM entries WHERE NOT settled ORDER BY line"
        for line, offset, result_id, custom_id in self._database.execute(query):
            yield LedgerEntry(line, offset, result_id, custom_id and msgspec.json.decode(custom_id))

    def request(self, entry: LedgerEntry) -> Request:
        """Raises a RequestError if the line is at fault."""
        line = read_line_at(self._file, entry.line, entry.offset)
        if self._result_id(line, named=entry.custom_id is not None) != entry.id:
            raise BatchError(
                f"The batch file changed at line {entry.line} as it ran. Run it again."
            )
        if entry.custom_id is None:
            custom_id, _ = decode(line)
            raise InvalidValue(
                f"The custom_id {custom_id!r} is already used by line {self._owner(custom_id)}. "
                "Give each line its own.",
                "custom_id",
            )
        return parse(line, self._endpoints)

    def _enter(self, line: Line) -> None:
        name = None
        with suppress(RequestError):  # reported when the line's turn comes
            custom_id, _ = decode(line)
            name = None if self._owner(custom_id) else msgspec.json.encode(custom_id)
        self._database.execute(
            "INSERT INTO entries (line, offset, id, custom_id) VALUES (?, ?, ?, ?)",
            [line.number, line.offset, self._result_id(line, named=name is not None), name],
        )
        self.total += 1

    def _owner(self, custom_id: CustomId) -> int | None:
        query = "SELECT line FROM entries WHERE custom_id = ?"
        row = self._database.execute(query, [msgspec.json.encode(custom_id)]).fetchone()
        return row and row[0]

    def _result_id(self, line: Line, *, named: bool) -> str:
        """Stored results depend on this never changing. A line with a custom_id may be moved."""
        digest = blake3(b"%s\n%d\n" % (self._salt, 0 if named else line.number))
        return ID_PREFIX + digest.update(line.text or b"").hexdigest(16)


def _not_json_lines(problem: str, jq_filter: str) -> BatchError:
    return BatchError(
        f"The batch file {problem}, and must have one request on each line. "
        f"Convert it with: jq -c {jq_filter} IN.json > IN.jsonl"
    )
