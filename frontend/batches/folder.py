"""The server's access to its data folder."""

import os
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from .disk import DiskThread
from .errors import STORAGE_ERRORS, explain_storage_error
from .store import DATABASE_NAME, Store

Returned = TypeVar("Returned")


def default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "vergence")


@contextmanager
def storage_errors_explained() -> Generator[None]:
    try:
        yield
    except STORAGE_ERRORS as error:
        raise explain_storage_error(error) from None


class DataFolder:
    """Created and locked on first use. While another server holds it, every use tries again."""

    def __init__(self, path: Path) -> None:
        # Unlike Path.expanduser, this does not raise for a user who has no home.
        self.path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
        self._store: Store | None = None
        self._thread = DiskThread()

    async def exists(self) -> bool:
        return await self._thread.run(os.path.exists, self.path / DATABASE_NAME)

    async def use(self, action: Callable[[Store], Returned]) -> Returned:
        """Runs one action at a time, off the event loop. Raises only RequestErrors."""

        def act() -> Returned:
            self._store = self._store or Store(self.path)
            return action(self._store)

        with storage_errors_explained():
            return await self._thread.run(act)

    async def release(self) -> None:
        """Lets other servers have the folder, until its next use."""
        await self._thread.run(self._close_store)

    async def close(self) -> None:
        await self._thread.close(self._close_store)

    def _close_store(self) -> None:
        if store := self._store:
            self._store = None
            store.close()
