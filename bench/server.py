"""Runs `vergence serve` on a free loopback port for the length of a `with` block."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx2
import psutil

from ..engine.errors import StartupError

HOST = "127.0.0.1"
START_TIMEOUT_S = 900.0  # the first start downloads the weights
STOP_TIMEOUT_S = 45.0
NO_SPECULATION = ("--num-speculative-tokens", "0")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


class LocalServer:
    def __init__(self, *flags: str, env: Mapping[str, str] | None = None) -> None:
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.base_url = f"{self.url}/v1"
        command = [sys.executable, "-Pm", "vergence.frontend.cli", "serve", *flags]
        self._scratch = Path(tempfile.mkdtemp(prefix="vergence-bench-"))
        self._log = self._scratch / "log"
        # Not the user's API key or data folder: this server would take over their batch jobs.
        isolation = {
            "VERGENCE_API_KEY": "",
            "VLLM_API_KEY": "",
            "XDG_DATA_HOME": str(self._scratch),
        }
        env = {**os.environ, **(env or {}), **isolation}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "--host", HOST, "--port", str(self.port)], stderr=log, env=env
            )

    def __enter__(self) -> Self:
        try:
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def status(self, path: str) -> int | None:
        """The HTTP status of a GET, or None if the server does not respond."""
        with suppress(httpx2.TransportError):
            # Plain http, so verify=False only saves loading the CA certificates at every poll.
            response = httpx2.get(self.url + path, timeout=10, trust_env=False, verify=False)
            return response.status_code

    def wait_until_ready(self, timeout_s: float = START_TIMEOUT_S) -> None:
        deadline = time.monotonic() + timeout_s
        while self.status("/health") != 200:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise StartupError(f"The server did not become ready:\n{self.log}")
            time.sleep(0.05)

    def processes(self) -> dict[str, psutil.Process]:
        """The server's processes by title: frontend, core, worker 0, decoder 0 and so on."""
        frontend = psutil.Process(self.process.pid)
        found = {"frontend": frontend}
        for child in frontend.children(recursive=True):
            with suppress(psutil.Error):
                title = " ".join(child.cmdline()).strip()
                if title.startswith("vergence: "):
                    found[title.removeprefix("vergence: ")] = child
        return found

    def memory(self) -> dict[str, int]:
        """Resident bytes by process. Shared pages count in each, so the sum is an upper bound."""
        resident = {}
        for name, process in self.processes().items():
            with suppress(psutil.Error):
                resident[name] = process.memory_info().rss
        return resident

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait(STOP_TIMEOUT_S)
        shutil.rmtree(self._scratch, ignore_errors=True)
