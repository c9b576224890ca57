"""Times work on a device without a sync, using CUDA events on a GPU."""

import time
from typing import Any

import torch


class Stopwatch:
    """Starts when it is made."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start = self._stop = self._now()

    def stop(self) -> None:
        self._stop = self._now()

    def seconds(self) -> float:
        if isinstance(self._start, float):
            return self._stop - self._start
        self._stop.synchronize()
        return self._start.elapsed_time(self._stop) / 1000

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
