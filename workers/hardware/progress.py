"""Progress on a GPU, where work that the host has queued may be minutes from finished."""

import os
from collections import deque
from collections.abc import Callable

import torch


class GpuProgress:
    """Reports only finished work, so that a slow card is not killed and a wedged one is."""

    def __init__(self, gpu: int, report: Callable[[], None]) -> None:
        self._gpu = gpu
        self._report = report
        self._marks: deque[torch.Event] = deque()

    def mark(self) -> None:
        """Reports the work queued so far: at once if it has finished, or else once it has."""
        if torch.cuda.is_current_stream_capturing():  # nothing runs, and a query would be an error
            return
        if (stream := torch.cuda.current_stream(self._gpu)).query():
            self._marks.clear()
            self._report()
        else:
            self._poll()
            self._marks.append(stream.record_event())

    def wait_until(self, done: Callable[[], bool]) -> None:
        """Takes the place of a long sync, during which nothing could be reported."""
        while not done():
            self._poll()
            os.sched_yield()

    def _poll(self) -> None:
        while self._marks and self._marks[0].query():
            self._marks.popleft()
            self._report()
