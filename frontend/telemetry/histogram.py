"""A histogram for one event loop. prometheus-client's takes a lock and scans its buckets."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in (1, 2.5, 5, 7.5)][:-2]


class Histogram:
    def __init__(self, bounds: Sequence[float] = SECONDS) -> None:
        self._bounds = [*bounds, float("inf")]
        self._counts = [0] * len(self._bounds)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[float, int]]:
        """Each upper bound, and how many values were at most that."""
        return list(zip(self._bounds, accumulate(self._counts), strict=True))
