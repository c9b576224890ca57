"""Files of results. They are a batch's only record of progress: a line written is a line done."""

import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct

from ..apis.json_lines import encode_line
from ..apis.openai.errors import error_body
from ..errors import RequestError
from .disk import open_locked, sync_folder
from .errors import BatchCancelled, BatchError, BatchExpired
from .ledger import ID_PREFIX, LedgerEntry
from .lines import CustomId

LINE_START = b'{"id":"' + ID_PREFIX.encode()
SYNC_EVERY_S = 1.0  # what a power cut can cost; a killed process loses nothing that it wrote
# How each API says that an answer reached a limit.
CUT_SHORT = {"length", "repetition", "incomplete", "max_tokens", "model_context_window_exceeded"}


class Response(Struct):
    status_code: int
    request_id: str
    body: dict[str, Any]


class Failure(Struct):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Result(Struct):
    """A line of OpenAI's output format, with two more fields."""

    id: str
    custom_id: CustomId | None
    response: Response | None
    error: Failure | None
    line: int
    checkpoint: str | None  # the fingerprint of the model that answered

    @classmethod
    def answered(cls, entry: LedgerEntry, body: dict[str, Any], checkpoint: str) -> Self:
        response = Response(200, entry.id, body)
        return cls(entry.id, entry.custom_id, response, None, entry.line, checkpoint)

    @classmethod
    def failed(cls, entry: LedgerEntry, error: RequestError, by_name: bool = False) -> Self:
        body = msgspec.to_builtins(error_body(error))
        place = entry.custom_id if by_name else f"Line {entry.line}"
        message = f"{place}: {body['error']['message']}"
        failure = Failure(error.code, message, error.param, entry.line)
        tried = not isinstance(error, BatchCancelled | BatchExpired)
        response = Response(error.status, entry.id, body) if tried else None
        return cls(entry.id, entry.custom_id, response, failure, entry.line, None)

    @property
    def is_cut_short(self) -> bool:
        body = self.response.body if self.response else {}
        reasons = [each.get("finish_reason") for each in body.get("choices", ())]
        return not CUT_SHORT.isdisjoint([*reasons, body.get("status"), body.get("stop_reason")])


class Tally(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def settled(self) -> int:
        return self.completed + self.failed

    def count(self, result: Result) -> None:
        if result.error or not result.response:
            self.failed += 1
            return
        count = partial(_sum_counts, result.response.body["usage"])
        self.completed += 1
        self.input_tokens += count("prompt_tokens", "input_tokens", "cache_read_input_tokens")
        self.cached_tokens += count("cached_tokens", "cache_read_input_tokens")
        self.output_tokens += count("completion_tokens", "output_tokens")
        self.reasoning_tokens += count("reasoning_tokens", "thinking_tokens")


def _sum_counts(usage: dict[str, Any], *names: str) -> int:
    """Each API has its own names for a count, in `usage` itself or among its details."""
    groups = [usage, *(each for each in usage.values() if isinstance(each, dict))]
    return sum(group.get(name, 0) for group in groups for name in names)


class ResultFile:
    """Locked to one writer. A file that holds anything but results is never changed."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise BatchError(f"{path} is not a regular file. Name a file for the output.")
        self.path = path.resolve()
        if not (file := open_locked(self.path)):
            raise BatchError(f"Another run is writing {path}. Wait for it, or name another output.")
        self._file = file
        self._synced_at = time.monotonic()

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def append(self, result: Result) -> None:
        self._write(encode_line(result) + b"\n")
        if time.monotonic() > self._synced_at + SYNC_EVERY_S:
            os.fsync(self._file.fileno())
            self._synced_at = time.monotonic()

    def recover(self) -> Iterator[Result]:
        """The results so far. After the last, a partly written line is completed or cut off."""
        whole_bytes = 0
        for number, text in enumerate(self._lines(), start=1):
            if text.strip():
                try:
                    yield msgspec.json.decode(text, type=Result)
                except msgspec.ValidationError:
                    raise self._not_a_result(number) from None
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    if text.endswith(b"\n") or not LINE_START.startswith(text[: len(LINE_START)]):
                        raise self._not_a_result(number) from None
                    self._file.truncate(whole_bytes)
                    return
            whole_bytes += len(text)
            if not text.endswith(b"\n"):
                self._write(b"\n")
                return

    def drop_failures(self) -> Iterator[None]:
        """Atomically replaces the file with a copy that has no failed lines."""
        copy_path = self.path.with_name(f".{self.path.name}.vergence-draft")
        copy = ResultFile(copy_path)
        try:
            copy._file.truncate(0)
            shutil.copymode(self.path, copy_path)
            for text in self._lines():
                if text.strip() and not msgspec.json.decode(text, type=Result).error:
                    copy._write(text)
                yield
            os.fsync(copy._file.fileno())
            copy_path.replace(self.path)
            self._file, copy._file = copy._file, self._file
            sync_folder(self.path.parent)
        finally:
            copy_path.unlink(missing_ok=True)
            copy.close()

    def _lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            while text := file.readline(len(LINE_START)):
                # Only what starts like a result is worth holding whole.
                yield text + file.readline() if text == LINE_START else text

    def _write(self, data: bytes) -> None:
        """All or nothing, as a full disk may take part of a line and later have room again."""
        size = self._file.seek(0, os.SEEK_END)
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError:
            self._file.truncate(size)
            raise

    def _not_a_result(self, number: int) -> BatchError:
        return BatchError(
            f"Line {number} of {self.path} is not a result that Vergence wrote, so the file was "
            "left as it is. Name another output."
        )
