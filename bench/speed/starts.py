"""Starts servers and times them, with a cache of packed weights that begins empty."""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from ...workers.loading.cache_folder import FOLDER_VARIABLE, OFF
from ..cache import cache_folder
from ..server import LocalServer

WRITE_TIMEOUT_S, WRITE_INTERVAL_S = 120.0, 0.5
UNFINISHED = "*.packed.*"


class Starts:
    def __init__(self, model: str, env: Mapping[str, str]) -> None:
        self.seconds: list[float] = []  # to ready, for each
        self._model, self._env = model, dict(env)
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def __enter__(self) -> Self:
        if os.environ.get(FOLDER_VARIABLE, "").strip().lower() != OFF:
            self._env[FOLDER_VARIABLE] = OFF
            with suppress(OSError):  # not in /tmp, since nothing is cached on a tmpfs
                cache_folder().mkdir(parents=True, exist_ok=True)
                self._scratch = tempfile.TemporaryDirectory(prefix="weights-", dir=cache_folder())
                self._env[FOLDER_VARIABLE] = self._scratch.name
        return self

    def __exit__(self, *_: object) -> None:
        if self._scratch:
            self._scratch.cleanup()

    @contextmanager
    def server(self, flags: list[str]) -> Iterator[LocalServer]:
        began = time.perf_counter()
        with LocalServer(self._model, *flags, env=self._env) as server:
            self.seconds.append(time.perf_counter() - began)
            self._wait_for_cache()
            yield server

    def _wait_for_cache(self) -> None:
        """A server writes it in the background, which would slow the first rows."""
        deadline = time.monotonic() + WRITE_TIMEOUT_S
        while self._scratch and time.monotonic() < deadline:
            time.sleep(WRITE_INTERVAL_S)
            if not any(Path(self._scratch.name).glob(UNFINISHED)):
                return
