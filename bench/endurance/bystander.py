"""One ordinary stream, sent again and again, and how long the others keep it waiting."""

import time
from collections.abc import Generator
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

from rich.table import Table

from ..client import STREAMED, Json, Reply

# With logprobs, a token that shows no text still gets a chunk.
FIELDS: Json = STREAMED | {"max_tokens": 64, "ignore_eos": True, "seed": 1, "logprobs": True}
RESTART, NO_NEIGHBOUR = "an engine restart", "no hostile neighbour"


class Interval(NamedTuple):
    start: float
    stop: float

    def overlap_s(self, other: "Interval") -> float:
        return min(self.stop, other.stop) - max(self.start, other.start)


class Bystander:
    def __init__(self) -> None:
        self._first_tokens: list[Interval] = []
        self._pauses: list[Interval] = []
        self._events: list[tuple[str, Interval]] = []

    def record(self, reply: Reply) -> None:
        if reply.output_times:
            self._first_tokens.append(Interval(reply.sent_at, reply.output_times[0]))
            self._pauses += map(Interval._make, pairwise(reply.output_times))

    @contextmanager
    def beside(self, event: str) -> Generator[None]:
        """Waits during this block are reported under this name."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self._events.append((event, Interval(start, time.perf_counter())))

    def report(self) -> tuple[Table, str]:
        first_tokens, pauses = self._longest(self._first_tokens), self._longest(self._pauses)
        table = Table(
            "Beside", "Times", "First token", "Pause", title="The bystander's longest waits"
        )
        names = [name for name, _ in self._events]
        for name in dict.fromkeys([NO_NEIGHBOUR, *names]):
            waits = (
                f"{each[name]:.2f} s" if name in each else "" for each in (first_tokens, pauses)
            )
            table.add_row(name, str(names.count(name) or ""), *waits)
        longest_s = max((wait for name, wait in pauses.items() if name != RESTART), default=0)
        return table, f"The bystander's longest pause, restarts aside: {longest_s:.2f} s"

    def _longest(self, waits: list[Interval]) -> dict[str, float]:
        longest: dict[str, float] = {}
        for wait in waits:
            cause = self._cause(wait)
            longest[cause] = max(longest.get(cause, 0), wait.stop - wait.start)
        return longest

    def _cause(self, wait: Interval) -> str:
        """A restart, if one overlaps the wait; or else the neighbour that overlaps it most."""
        overlaps = [
            (name == RESTART, seconds, name)
            for name, interval in self._events
            if (seconds := wait.overlap_s(interval)) > 0
        ]
        return max(overlaps)[2] if overlaps else NO_NEIGHBOUR
