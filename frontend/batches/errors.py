"""The ways in which a batch, or the folder that holds it, can fail."""

import errno
import sqlite3

from ...engine.errors import VergenceError
from ..errors import RequestError

STORAGE_ERRORS = (OSError, sqlite3.Error)


class BatchError(VergenceError):
    """The batch as a whole cannot go on. What it has answered is kept."""


class BatchCancelled(RequestError):
    code = "batch_cancelled"


class BatchExpired(RequestError):
    code = "batch_expired"


class Conflict(RequestError):
    status, code = 409, "conflict"


class DataDirInUse(RequestError):
    status, code = 409, "data_dir_in_use"


class DataDirUnusable(RequestError):
    status, type, code = 500, "server_error", "data_dir_unusable"


class DiskFull(RequestError):
    status, type, code = 507, "server_error", "disk_full"


def explain_storage_error(error: Exception) -> RequestError:
    no_space = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    if no_space or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
        return DiskFull("The server's disk is full. Delete files, or move --data-dir elsewhere.")
    return DataDirUnusable(f"The data folder cannot be used: {error}. Check --data-dir.")
