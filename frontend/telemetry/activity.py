"""What the engine is doing and has done. The metrics and the periodic line both read this."""

import operator
from collections import Counter

from msgspec.structs import astuple

from ...engine.protocol import Stats
from ..errors import RequestError
from .counts import Counts
from .trace import PHASES, Phase, RequestTrace


class Activity:
    def __init__(self, prefix_caching: bool) -> None:
        self.open: dict[RequestTrace, None] = {}  # oldest first
        self.counts = Counts(prefix_caching)
        self.finish_reasons = dict.fromkeys(["stop", "length", "repetition", "abort", "error"], 0)
        # From zero, or Prometheus would miss each code's first failure.
        self.failures = Counter(dict.fromkeys(_error_codes(), 0))
        self.kv_blocks = 0
        self.core_is_up = False
        self.stats = Stats()  # of the current core
        self.last_step_at = 0.0
        self._earlier_cores = Stats()

    def forget_core(self) -> None:
        self._earlier_cores, self.stats = self.totals(), Stats()
        self.core_is_up = False

    def totals(self) -> Stats:
        """The counters, summed over restarts. The gauges in it mean nothing."""
        sums = map(operator.add, astuple(self._earlier_cores), astuple(self.stats))
        return Stats(**dict(zip(Stats.__struct_fields__, sums, strict=True)))

    def kv_usage(self) -> float:
        return self.stats.used_blocks / max(self.kv_blocks, 1)

    def running_and_waiting(self) -> tuple[int, int]:
        """The choices that the core has admitted, and those that wait for it."""
        phases = [each.phase for trace in list(self.open) for each in trace.choices if each.phase]
        waiting = phases.count("queue")
        return len(phases) - waiting, waiting

    def by_phase(self) -> dict[Phase, list[RequestTrace]]:
        phases: dict[Phase, list[RequestTrace]] = {phase: [] for phase in PHASES}
        for trace in list(self.open):
            phases[trace.phase].append(trace)
        return phases


def _error_codes() -> list[str]:
    kinds = RequestError.__subclasses__()
    return [kind.code for kind in kinds if kind.__module__ == RequestError.__module__]
