"""Process-level helpers for the commands: the descriptor limit, and exiting."""

import logging
import os
import resource
import sys
from contextlib import suppress

from ..async_engine import AsyncEngine

SIGNAL_STATUS_BASE = 128  # after a signal, a shell reports this plus the signal's number


def allow_many_connections() -> None:
    """Each open request holds a socket, and the usual soft limit is 1024 descriptors."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def exit_if_loading(engine: AsyncEngine, status: int) -> None:
    """Exits at once if the engine never started: a normal exit would wait for a download thread."""
    if not engine.started:
        logging.shutdown()
        sys.stdout.flush()
        os._exit(status)
