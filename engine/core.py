"""The engine core: keeps the workers fed with plans, and turns their results into outputs."""

from collections import deque
from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakValueDictionary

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
    PromptTokens,
    Scheduled,
    Shared,
    StepResult,
    Submit,
)
from .scheduler.request import Prompt, Request
from .scheduler.scheduler import Scheduler, Step


class Core:
    """All of the core's logic. Its I/O is passed in, so that the simulation can run it."""

    def __init__(
        self,
        config: EngineConfig,
        limits: Limits,
        to_frontend: Callable[[FromCore], None],
        to_workers: Callable[[Plan], None],
    ) -> None:
        self._scheduler = Scheduler(limits, config.enable_prefix_caching)
        self._limits = limits
        self._depth = MAX_PLANS_IN_FLIGHT if config.async_scheduling else 1
        self._in_flight: deque[Step] = deque()
        self._to_frontend = to_frontend
        self._to_workers = to_workers
        # The frontend treats silence as a stall, so each message gets a step, even an empty one.
        self._reply_due = False
        self._unsent: Outputs | None = None  # only within `complete`
        self._prompts: WeakKeyDictionary[Shared[PromptTokens], Prompt] = WeakKeyDictionary()
        # Different prompts may have the same image, and one copy is enough.
        self._items: WeakValueDictionary[bytes, EncoderItem] = WeakValueDictionary()

    def handle(self, message: Submit | Cancel | Ping) -> None:
        """Only queues the change. `advance` plans, so that a burst becomes one batch."""
        if isinstance(message, Submit):
            self._scheduler.add(self._request(message))
        elif isinstance(message, Cancel):
            self._scheduler.cancel(message.request_id)
        self._reply_due = True

    def complete(self, result: StepResult) -> None:
        step = self._in_flight.popleft()
        self._unsent = self._scheduler.complete(step, result)
        self._reply_due = False
        if step.has_drafts:  # nothing was planned behind it, so the workers are waiting
            self._plan_step()
        self._send_outputs()

    def advance(self) -> None:
        """Plans steps until the pipeline is full, or there is nothing to do."""
        while len(self._in_flight) < self._depth and self._plan_step():
            pass

    def _plan_step(self) -> bool:
        must_step = not self._in_flight and (self._reply_due or len(self._scheduler) > 0)
        step = self._scheduler.plan(even_if_empty=must_step)
        # Before the plan, so that the frontend knows whom to suspect if it crashes a worker.
        if events := self._scheduler.take_events():
            self._send_outputs()  # a preempted request is submitted again with all its output
            self._to_frontend(Scheduled(events))
        if not step:
            return False
        if len(self._scheduler) and not step.plan.has_work:
            # Better a restart than a silent hang.
            raise RuntimeError(f"No request can move: {self._scheduler.stats()}")
        self._in_flight.append(step)
        self._to_workers(step.plan)
        return True

    def _send_outputs(self) -> None:
        if self._unsent:
            self._to_frontend(self._unsent)
            self._unsent = None

    def _request(self, submit: Submit) -> Request:
        if submit.prompt not in self._prompts:
            self._prompts[submit.prompt] = Prompt(
                submit.prompt.value, self._limits.dynamic_rope_from, self._limits.two_way_prompts
            )
        if items := submit.items and submit.items.value:
            items[:] = [self._shared(item, submit.prompt.value.adapter) for item in items]
        return Request(submit, self._prompts[submit.prompt])

    def _shared(self, item: EncoderItem, adapter: int) -> EncoderItem:
        if not item.has_pixels:
            return self._items.get(item.digest, item)
        return self._items.setdefault(item.digest, replace(item, adapter=adapter))
