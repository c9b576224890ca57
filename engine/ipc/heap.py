"""Keeps pauses of Python's garbage collector out of engine steps, and out of imports."""

import gc
from collections.abc import Generator
from contextlib import contextmanager

# More objects than one step's messages hold at once. Reference counting frees those anyway.
GEN0_THRESHOLD = 50_000


def freeze_gc_heap() -> None:
    """Call after start-up: its objects are never scanned again, and newer ones only seldom."""
    gc.freeze()
    gc.set_threshold(GEN0_THRESHOLD)


@contextmanager
def gc_paused() -> Generator[None]:
    """For a process's imports, which make many objects to scan and little garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
