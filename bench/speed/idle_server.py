"""Runs a real server, but for its workers, which compute nothing."""

import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ...engine.config import DEFAULT_MODEL
from ...engine.ipc.executor import WORKER_MODULE
from ..server import LocalServer
from . import idle_worker

# Every Python process runs this file first, so the server needs no switch for the benchmark.
SITECUSTOMIZE = f"""
import sys
if {WORKER_MODULE!r} in sys.orig_argv:
    import {idle_worker.__name__} as idle_worker
    sys.modules[{WORKER_MODULE!r}] = idle_worker
"""


@contextmanager
def idle_server(streams: int, step_s: float, replicas: int = 1) -> Generator[LocalServer]:
    with TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(SITECUSTOMIZE)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        flags = ["--device", "cpu", "--max-num-seqs", str(streams), "-dp", str(replicas)]
        flags += ["--load-format", "dummy"]
        env = {"PYTHONPATH": path, idle_worker.STEP_VARIABLE: str(step_s)}
        with LocalServer(DEFAULT_MODEL, *flags, env=env) as server:
            yield server
