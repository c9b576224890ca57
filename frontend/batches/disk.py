"""Blocking file work, kept off the event loop."""

import asyncio
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from pathlib import Path
from typing import Any, TypeVar

Returned = TypeVar("Returned")

SLICE_S = 0.05


class DiskThread:
    """Runs calls in order. A submitted call runs even if its caller is cancelled."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "vergence-disk")

    async def run(self, function: Callable[..., Returned], *arguments: Any) -> Returned:
        loop = asyncio.get_running_loop()
        return await asyncio.shield(loop.run_in_executor(self._executor, function, *arguments))

    async def run_steps(self, steps: Iterator[object]) -> None:
        """Does long work in slices, between which it can be cancelled."""

        def advance() -> bool:
            pause_at = time.monotonic() + SLICE_S
            return any(time.monotonic() > pause_at for _ in steps)

        while await self.run(advance):
            pass

    async def close(self, last_call: Callable[[], object]) -> None:
        try:
            await self.run(last_call)
        finally:
            self._executor.shutdown(wait=False)


def open_locked(path: Path) -> FileIO | None:
    """The file, for appending, or None if it is locked. Even kill -9 releases the lock."""
    file = FileIO(os.fspath(path), "a+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else its holder replaced it
            return file
    except BlockingIOError:
        pass
    except OSError:
        file.close()
        raise
    file.close()
    return None


def sync_folder(folder: Path) -> None:
    """Makes new names in the folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
