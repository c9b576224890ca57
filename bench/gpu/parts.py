"""Runs one part of the GPU check. Usage: parts.py NAME RESULTS_FILE"""

import logging
import sys
from importlib import import_module
from pathlib import Path

from .report import Report

# Imported only when run, since the kernel parts must not need the engine's dependencies.
MODULES = {
    "kernels": "kernel_check",
    "speed": "kernel_speed",
    "answers": "answers",
    "baseline": "baseline",
    "traffic": "engine_check",
}

if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("vergence").setLevel(logging.INFO)
    kind, *arguments = sys.argv[1].split()
    import_module(f".{MODULES[kind]}", __package__).run(Report(Path(sys.argv[2])), *arguments)
