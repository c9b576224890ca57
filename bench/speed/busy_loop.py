"""A neighbour that keeps one CPU busy, on the same CPUs as this process and its server."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# It also ends if its parent is killed.
SPIN = """\
import os, sys
while os.getppid() == int(sys.argv[1]):
    for _ in range(1_000_000):
        pass
"""
STOP_TIMEOUT_S = 10.0


@contextmanager
def busy_loop() -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-ISc", SPIN, str(os.getpid())])
    try:
        yield
    finally:
        process.kill()
        process.wait(STOP_TIMEOUT_S)
