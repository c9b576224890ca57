"""Writes the log from a thread, so that a pipe which nobody reads cannot stop the server."""

import logging
import os
import select
import threading
from contextlib import suppress
from queue import SimpleQueue

MAX_WAITING_LINES = 10_000
FLUSH_TIMEOUT_S = 2.0


class BackgroundLogHandler(logging.Handler):
    """When too many lines are waiting it drops the new ones, and later says how many."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        # Not a Queue, whose lock would deadlock when a finalizer logs in the middle of a call.
        self._waiting: SimpleQueue[str | threading.Event] = SimpleQueue()
        self._dropped = 0
        threading.Thread(target=self._write_all, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._waiting.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        dropped, self._dropped = self._dropped, 0
        gap = f"({dropped} lines were dropped: the log was not being read)\n" if dropped else ""
        try:
            self._waiting.put(f"{gap}{self.format(record)}\n")
        except Exception:
            self._dropped += dropped
            self.handleError(record)

    def flush(self) -> None:
        self._waiting.put(written := threading.Event())
        written.wait(FLUSH_TIMEOUT_S)

    def _write_all(self) -> None:
        while True:
            if isinstance(item := self._waiting.get(), threading.Event):
                item.set()
                continue
            # Not through sys.stderr, where a blocked write would hold a lock that exiting needs.
            data = item.encode(errors="backslashreplace")
            with suppress(OSError):
                while data:
                    try:
                        data = data[os.write(self._descriptor, data) :]
                    except BlockingIOError:  # another process can make a shared pipe non-blocking
                        select.select([], [self._descriptor], [])
