"""Writes the log from a thread, so that a pipe which nobody reads cannot stop any process."""

import atexit
import functools
import os
import select
import threading
from contextlib import suppress
from queue import SimpleQueue

from .logs import in_log_format, uses_json

STDERR = 2
MAX_WAITING_LINES = 10_000  # a child's lines that arrive together count as one
RELAY_CHUNK_BYTES = 4096
MAX_LINE_BYTES = 16384  # a traceback is one line in JSON
FLUSH_TIMEOUT_S = 2.0


class LogWriter:
    """When too many lines are waiting it drops the new ones, and later says how many."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # Not a Queue, whose lock would deadlock when a finalizer logs in the middle of a call.
        self._waiting: SimpleQueue[bytes | threading.Event] = SimpleQueue()
        self._dropped = 0
        threading.Thread(target=self._write_all, name="log", daemon=True).start()
        atexit.register(self.flush)

    def write(self, lines: bytes) -> None:
        """Never blocks."""
        if self._waiting.qsize() >= MAX_WAITING_LINES:
            count = lines.count(b"\n")
            self._dropped += count
            return
        dropped, self._dropped = self._dropped, 0
        if dropped:
            gap = b"(%d lines were dropped: the log was not being read)\n" % dropped
            lines = _formatted(gap) + lines
        self._waiting.put(lines)

    def flush(self) -> None:
        self._waiting.put(written := threading.Event())
        written.wait(FLUSH_TIMEOUT_S)

    def relay(self, pipe: int) -> None:
        """Copies a pipe to its end, and closes it. Lines stay whole, unless they are very long."""
        unfinished, silent = b"", True
        while chunk := os.read(pipe, RELAY_CHUNK_BYTES):
            data, silent = unfinished + chunk, False
            end = data.rfind(b"\n") + 1 or (len(data) if len(data) >= MAX_LINE_BYTES else 0)
            if end:
                self.write(_formatted(data[:end]))
            unfinished = data[end:]
        os.close(pipe)
        if unfinished:
            self.write(_formatted(unfinished + b"\n"))
        if not silent:
            self.flush()

    def _write_all(self) -> None:
        while True:
            if isinstance(data := self._waiting.get(), threading.Event):
                data.set()
                continue
            # Not through sys.stderr, where a blocked write would hold a lock that exiting needs.
            with suppress(OSError):
                while data:
                    try:
                        data = data[os.write(self._descriptor, data) :]
                    except BlockingIOError:  # another process can make a shared pipe non-blocking
                        select.select([], [self._descriptor], [])


def _formatted(lines: bytes) -> bytes:
    if not uses_json():
        return lines
    texts = (line.decode(errors="replace") for line in lines.splitlines())
    return "".join(f"{in_log_format(text)}\n" for text in texts).encode()


@functools.cache
def log_writer(descriptor: int) -> LogWriter:
    """One for each descriptor, so that this process's lines and its children's stay in order."""
    return LogWriter(descriptor)


os.register_at_fork(after_in_child=log_writer.cache_clear)  # threads do not survive a fork
