"""Bounds the time that a step spends on rows that are slow to sample."""

from .request import RunningRequest

SLOW_ROWS_PER_STEP_S = 0.05


class SlowRows:
    """Most rows take microseconds, but a grammar or a ban can take 10 ms. Those take turns."""

    def __init__(self) -> None:
        self._seconds: dict[RunningRequest, float] = {}  # the least recently scheduled first

    def __contains__(self, run: RunningRequest) -> bool:
        return run in self._seconds

    def record(self, runs: list[RunningRequest], slow_rows: dict[int, float]) -> None:
        """`slow_rows` is by row, from the result of a step that had these runs."""
        for run in runs if slow_rows or self._seconds else ():
            if run.row in slow_rows and not run.ended:
                self._seconds[run] = slow_rows[run.row]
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
            if spent_s >= SLOW_ROWS_PER_STEP_S:
                break
            left_out.remove(run)
            self._seconds[run] = seconds = self._seconds.pop(run)
            spent_s += seconds
        return [run for run in runs if run not in left_out]
