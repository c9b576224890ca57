"""Keeps Python's cycle collector out of the way of a step."""

import gc

# More than the messages of a step, which are freed by their counts, hold at once.
YOUNG_OBJECTS = 50_000


def settle_heap() -> None:
    """For when start-up is over. What it made is never walked again, and the rest seldom."""
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
