"""The real worker, from its start-up to its main loop, on a MetaGpu and with no sockets."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from types import coroutine
from typing import Any
from unittest.mock import Mock, patch

import torch

from ...engine.checkpoint import Checkpoint
from ...engine.config import EngineConfig
from ...engine.protocol import Allocate, Join, Load, Start, Vocabulary
from ...engine.sizing.memory import plan_memory
from ...engine.specs import read_spec
from ...kernels.checks import checked
from ...kernels.checks.trials import Trial
from ...workers import main
from .gpu import MetaGpu


class MetaWorker:
    """It stands in for the worker's link to the core. Rank 0 runs alone, whatever -tp says."""

    def __init__(self, start: Start) -> None:
        self.config, self.spec = start.config, start.spec
        self.calls: deque[object] = deque()
        self.send: Callable[[Any], object] = lambda answer: None
        self.main: Any = None
        self._start = start

    @property
    def readable(self) -> bool:
        return bool(self.calls)

    @coroutine
    def expect(self, kind: type) -> Generator[None, None, object]:
        while not self.calls:
            yield
        return self.calls.popleft()

    def report_progress(self) -> None:
        """There is no supervisor to tell."""

    def run(self, on_answer: Callable[[Any], object]) -> None:
        """Runs until every call is answered. `on_answer` may add calls."""
        self.send = on_answer
        self.main.send(None)

    def call(self, *calls: object) -> list[Any]:
        self.calls += calls
        self.run((answers := []).append)
        return answers

    def start(self) -> None:
        """Does the core's part in start-up."""
        config, spec = self.config, self.spec
        (device,) = self.call(Join(self._start, 0, "", config.tensor_parallel_size, local_gpu=0))
        self.forecast = plan_memory(config, spec, device)
        (loaded,) = self.call(Load(self.forecast.limits, ("", 0)))
        self.plan = plan_memory(config, spec, device, loaded.peak_bytes)
        self.call(Allocate(self.plan.limits))


@contextmanager
def meta_worker(gpu: MetaGpu, model: str, **options: Any) -> Iterator[MetaWorker]:
    """A started worker, with random weights. Takes the engine's options."""
    config = EngineConfig(model=model, device="cuda", load_format="dummy", **options)
    checkpoint = Checkpoint.open(model)
    tokenizer = checkpoint.path("tokenizer.json")
    vocabulary = Vocabulary(tokenizer.read_text() if tokenizer.exists() else "", [0])
    worker = MetaWorker(Start(config, checkpoint, read_spec(checkpoint, config), vocabulary))
    with (
        patch.multiple(
            main, CoreLink=lambda *_: worker, Rendezvous=Mock(), freeze_gc_heap=lambda: None
        ),
        patch.object(checked._Checker, "_fault", _run_kernels_only),
        patch.object(torch, "set_num_threads"),
        torch.no_grad(),
        gpu.installed(),
        closing(main.main(Mock())) as worker.main,
    ):
        worker.start()
        yield worker


def _run_kernels_only(checker: Any, trial: Trial) -> None:
    """A trial with no reference, which needs values. It still meets every variant."""
    deque(trial.run(checker._kernels), maxlen=0)
