"""A logging handler that never blocks, even on a pipe which nobody reads."""

import logging

from ...engine.log_writer import log_writer


class BackgroundLogHandler(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._writer = log_writer(descriptor)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._writer.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        self._writer.flush()
