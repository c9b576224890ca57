"""A folder of files that can be made again, bounded in bytes and shared between processes."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import psutil

FOLDER_VARIABLE, OFF = "VERGENCE_WEIGHT_CACHE", "off"
MAX_BYTES = 64 << 30
MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")
# Nothing else is ever counted or deleted, since the user may name a folder that holds other files.
OWN_FILE = re.compile(r"[0-9a-f]{32}\.packed(?P<draft>\.\w+)?")


def user_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vergence").expanduser()


@dataclass(frozen=True)
class CacheFolder:
    folder: Path

    @classmethod
    def from_environment(cls) -> Self | None:
        chosen = os.environ.get(FOLDER_VARIABLE, "").strip()
        if chosen.lower() == OFF:
            return None
        try:
            return cls(Path(chosen).expanduser() if chosen else user_cache_folder() / "weights")
        except RuntimeError:  # a container's user may have no home
            return None

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.packed"

    def open(self, key: str) -> BinaryIO | None:
        """Also marks it as recently used."""
        with suppress(OSError):  # the folder may be read-only
            os.utime(self.path(key))
        with suppress(OSError):
            return self.path(key).open("rb")

    def remove(self, key: str) -> None:
        with suppress(OSError):
            self.path(key).unlink()

    def add(self, key: str, size: int, write: Callable[[BinaryIO], None]) -> bool:
        """False if it was there already. Waits for other writers, and raises OSError if it fails.

        Nothing is synced to disk, so a reader must check what it reads.
        """
        if _is_in_memory(self.folder):
            raise OSError("it is on a file system in memory, which the memory plan does not count")
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with (self.folder / "packed.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.path(key).exists():
                return False
            self._make_room(size)
            descriptor, draft = tempfile.mkstemp(prefix=f"{self.path(key).name}.", dir=self.folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    write(file)
                Path(draft).replace(self.path(key))
            finally:
                Path(draft).unlink(missing_ok=True)
        return True

    def _make_room(self, size: int) -> None:
        """Evicts the least recently used. The cache never takes more space than it leaves free."""
        entries: list[tuple[int, int, Path]] = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if (own := OWN_FILE.fullmatch(path.name)) and own["draft"]:
                    path.unlink()  # the lock is ours, so its writer has died
                elif own:
                    entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        used = sum(each for _, each, _ in entries)
        limit = min(MAX_BYTES, (shutil.disk_usage(self.folder).free + used) // 2)
        if size > limit:
            raise OSError(f"they take {size >> 20} MiB, and it may hold {limit >> 20}")
        for _, evicted, path in sorted(entries):
            if used + size > limit:
                path.unlink(missing_ok=True)
                used -= evicted


def _is_in_memory(folder: Path) -> bool:
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    mounts = (kinds[each] for each in (folder, *folder.parents) if each in kinds)
    return next(mounts, "") in MEMORY_FILE_SYSTEMS
