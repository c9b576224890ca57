"""Keeps pauses of Python's garbage collector out of engine steps."""

import gc

# More objects than one step's messages hold at once. Reference counting frees those anyway.
GEN0_THRESHOLD = 50_000


def freeze_gc_heap() -> None:
    """Call after start-up: its objects are never scanned again, and newer ones only seldom."""
    gc.freeze()
    gc.set_threshold(GEN0_THRESHOLD)
