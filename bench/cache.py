"""What the benchmarks build once and keep: peers' environments, and models."""

import fcntl
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from ..engine.errors import VergenceError
from ..workers.loading.cache_folder import user_cache_folder

LOCK_TIMEOUT_S = 3600.0
LOCK_INTERVAL_S = 0.5
COMPLETE = ".complete"


def cache_folder() -> Path:
    return user_cache_folder() / "bench"


def is_built(name: str) -> bool:
    return (cache_folder() / name / COMPLETE).exists()


def built(name: str, build: Callable[[Path], None]) -> Path:
    """The folder of this name. Unless an earlier run completed it, `build` fills it now.

    It is built in place, since a virtual environment cannot be moved.
    """
    folder = cache_folder() / name
    if is_built(name):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f"{folder.name}.lock").open("w") as lock:
            _acquire(lock.fileno(), folder)
            if not is_built(name):
                _build(folder, build)
    except OSError as error:
        raise VergenceError(
            f"Cannot write {folder}: {error}. XDG_CACHE_HOME can name another place."
        ) from None
    return folder


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # what a killed run left
    folder.mkdir()
    try:
        build(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / COMPLETE).touch()


def _acquire(lock: int, folder: Path) -> None:
    deadline = time.monotonic() + LOCK_TIMEOUT_S
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise VergenceError(f"Another run is still building {folder}.") from None
            time.sleep(LOCK_INTERVAL_S)
