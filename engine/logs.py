"""The log format of all processes."""

import json
import logging
import os
from contextlib import suppress
from datetime import UTC, datetime

ACTIVITY_LOGGER = "vergence.activity"  # a line for each request, and the periodic statistics
FORMAT_VARIABLE = "VERGENCE_LOG_FORMAT"  # which child processes inherit
FIELDS = "fields"  # a record's `extra`, whose entries a JSON line has too


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        source = {"logger": record.name, "pid": record.process}
        message = super().format(record)  # with any traceback
        return _json_line(record.levelname, message, source | getattr(record, FIELDS, {}))


def uses_json() -> bool:
    return os.environ.get(FORMAT_VARIABLE) == "json"


def configure_logging(level: int | str, handler: logging.Handler | None = None) -> None:
    """At INFO, activity is hidden until `show_activity`: it would bury a progress bar or chat."""
    handler = handler or logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")
    handler.setFormatter(JsonFormatter() if uses_json() else text)
    logging.basicConfig(handlers=[handler])
    if uses_json():
        logging.captureWarnings(True)
    logger = logging.getLogger("vergence")
    logger.setLevel(level)
    if logger.level == logging.INFO:
        logging.getLogger(ACTIVITY_LOGGER).setLevel(logging.WARNING)


def show_activity() -> None:
    logging.getLogger(ACTIVITY_LOGGER).setLevel(logging.NOTSET)


def in_log_format(text: str, level: str = "WARNING") -> str:
    """For what bypasses `logging`, such as a native library's output."""
    if not uses_json():
        return text
    with suppress(ValueError):
        if text.startswith('{"time"') and json.loads(text):
            return text
    return _json_line(level, text, {})


def _json_line(level: str, message: str, fields: dict[str, object]) -> str:
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": level, "message": message} | fields)
