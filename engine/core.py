"""The engine core: keeps the workers fed with plans, and turns their results into outputs."""

from collections import deque
from collections.abc import Callable
from weakref import WeakValueDictionary

from msgspec.structs import replace

from .config import EngineConfig
from .protocol import (
    MAX_PLANS_IN_FLIGHT,
    Cancel,
    EncoderItem,
    FromCore,
    Limits,
    Outputs,
    Ping,
    Plan,
    Started,
    StepResult,
    Submit,
)
from .scheduler.request import Request
from .scheduler.scheduler import Scheduler, Step


class Core:
    """All of the core's logic, with its I/O passed in."""

    def __init__(
        self,
        config: EngineConfig,
        limits: Limits,
        to_frontend: Callable[[FromCore], None],
        to_workers: Callable[[Plan], None],
    ) -> None:
        self._scheduler = Scheduler(limits, config.enable_prefix_caching)
        self._dynamic_rope_from = limits.dynamic_rope_from
        self._depth = MAX_PLANS_IN_FLIGHT if config.async_scheduling else 1
        self._in_flight: deque[Step] = deque()
        self._to_frontend = to_frontend
        self._to_workers = to_workers
        self._owes_report = False
        # Each of a request's n answers brings the pixels along, and one copy is enough.
        self._items: WeakValueDictionary[bytes, EncoderItem] = WeakValueDictionary()

    def handle(self, message: Submit | Cancel | Ping) -> None:
        """Takes a message in. `advance` acts on it, so that a burst is planned as one batch."""
        if isinstance(message, Submit):
            items = [self._items.setdefault(item.digest, item) for item in message.items]
            self._scheduler.add(Request(replace(message, items=items), self._dynamic_rope_from))
        elif isinstance(message, Cancel):
            self._scheduler.cancel(message.request_id)
        self._owes_report = True

    def complete(self, result: StepResult) -> None:
        outputs = self._scheduler.complete(self._in_flight.popleft(), result)
        self._to_frontend(Outputs(outputs, self._scheduler.stats()))
        self._owes_report = False

    def advance(self) -> None:
        while len(self._in_flight) < self._depth and (step := self._scheduler.plan()):
            self._dispatch(step)
        if not self._in_flight:
            if len(self._scheduler):  # better a restart than a silent hang
                raise RuntimeError(f"No request can move: {self._scheduler.stats()}")
            if self._owes_report:
                self._dispatch(Step(Plan(), [], {}))

    def _dispatch(self, step: Step) -> None:
        if step.cached_tokens:
            self._to_frontend(Started(step.cached_tokens))
        self._in_flight.append(step)
        self._to_workers(step.plan)
