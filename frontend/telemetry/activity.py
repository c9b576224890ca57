"""What the engine is doing and has done. The metrics and the periodic line both read this."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import astuple

from ...engine.protocol import Stats
from ..errors import RequestError
from .counts import Counts
from .trace import PHASES, Phase, RequestTrace


@dataclass(slots=True)
class CoreActivity:
    stats: Stats = field(default_factory=Stats)
    is_up: bool = False
    last_step_at: float = 0.0


class Activity:
    def __init__(self, prefix_caching: bool, replicas: int = 1) -> None:
        self.open: dict[RequestTrace, None] = {}  # oldest first
        self.counts = Counts(prefix_caching)
        self.finish_reasons = dict.fromkeys(["stop", "length", "repetition", "abort", "error"], 0)
        # From zero, or Prometheus would miss each code's first failure.
        self.failures = Counter(dict.fromkeys(_error_codes(), 0))
        self.kv_blocks = 0  # of each replica
        self.cores = [CoreActivity() for _ in range(replicas)]  # the current ones
        self._earlier_cores = Stats()

    @property
    def stats(self) -> Stats:
        return _sum(*(core.stats for core in self.cores))

    @property
    def is_up(self) -> bool:
        return any(core.is_up for core in self.cores)

    def forget_core(self, replica: int) -> None:
        self._earlier_cores = _sum(self._earlier_cores, self.cores[replica].stats)
        self.cores[replica] = CoreActivity()

    def totals(self) -> Stats:
        """The counters, summed over restarts. The gauges in it mean nothing."""
        return _sum(self._earlier_cores, self.stats)

    def kv_usage(self) -> float:
        live_blocks = self.kv_blocks * sum(core.is_up for core in self.cores)
        return min(self.stats.used_blocks / max(live_blocks, 1), 1.0)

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


def _sum(*stats: Stats) -> Stats:
    sums = map(sum, zip(*map(astuple, stats), strict=True))
    return Stats(**dict(zip(Stats.__struct_fields__, sums, strict=True)))


def _error_codes() -> list[str]:
    kinds = RequestError.__subclasses__()
    return [kind.code for kind in kinds if kind.__module__ == RequestError.__module__]
