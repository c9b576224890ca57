"""Keeps the cost of grammars out of other requests' steps: their compiling, and their masks."""

from collections.abc import Sequence
from weakref import WeakSet

from ..protocol import Shared
from .request import RunningRequest

MAX_COMPILING = 4  # more would only queue in the workers, and then hold memory there
SLOW_MASKS_PER_STEP_S = 0.05


class GrammarCompiles:
    """A request waits in the queue until its grammar is compiled, so no step waits for that."""

    def __init__(self) -> None:
        self._compiled: WeakSet[Shared[str]] = WeakSet()
        self._wanted: dict[Shared[str], None] = {}

    def is_compiled(self, grammar: Shared[str]) -> bool:
        return grammar in self._compiled

    def want(self, grammar: Shared[str]) -> bool:
        """Whether the next plan will name it."""
        if len(self._wanted) < MAX_COMPILING:
            self._wanted[grammar] = None
        return grammar in self._wanted

    def take_wanted(self) -> list[Shared[str]]:
        wanted, self._wanted = self._wanted, {}
        return list(wanted)

    def record(self, grammars: list[Shared[str]], compiled: Sequence[bool]) -> None:
        self._compiled.update(each for each, done in zip(grammars, compiled, strict=True) if done)


class SlowMasks:
    """Most masks take microseconds, but some grammars take 10 ms a token. Their runs take turns."""

    def __init__(self) -> None:
        self._seconds: dict[RunningRequest, float] = {}  # the least recently scheduled first

    def record(self, runs: list[RunningRequest], slow_masks: dict[int, float]) -> None:
        """`slow_masks` is by row, from the result of a step that had these runs."""
        for run in runs if slow_masks or self._seconds else ():
            if run.row in slow_masks and not run.ended:
                self._seconds[run] = slow_masks[run.row]
            else:
                self.forget(run)

    def forget(self, run: RunningRequest) -> None:
        self._seconds.pop(run, None)

    def take_turns(self, runs: list[RunningRequest]) -> list[RunningRequest]:
        """Those of the runs that may be in the next step."""
        if not self._seconds:
            return runs
        left_out, spent_s = self._seconds.keys() & runs, 0.0
        for run in [run for run in self._seconds if run in left_out]:
            if spent_s >= SLOW_MASKS_PER_STEP_S:
                break
            left_out.remove(run)
            self._seconds[run] = seconds = self._seconds.pop(run)
            spent_s += seconds
        return [run for run in runs if run not in left_out]
