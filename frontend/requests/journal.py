"""Every open choice with its tokens so far, from which another core resumes after a crash.

The journal is in memory: it outlives the cores and the workers, but not the frontend.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from ...engine.protocol import (
    Admitted,
    Cancel,
    Compiling,
    Event,
    FinishReason,
    Outputs,
    Preempted,
    Scheduled,
    Submit,
)
from ..errors import EngineCrashed, InvalidValue, RequestError
from .choice import Choice, Listener
from .router import Router

_NOBODY = Listener()


@dataclass(eq=False)
class _Core:
    """One replica's core, from when it is ready until it dies."""

    replica: int
    send: Callable[[Submit | Cancel], None]
    choices: dict[Choice, None] = field(default_factory=dict)
    submissions: int = 0
    alone: Choice | None = None  # the suspect that it is kept for


class _Place(NamedTuple):
    core: _Core
    request_id: int


class Journal:
    """Does no I/O. While a replica has suspects, the oldest runs alone until it gives a token."""

    def __init__(self) -> None:
        self._choices: dict[Choice, _Place | None] = {}  # oldest first
        self._submitted: dict[int, Choice] = {}
        self._ids = count()  # one for each submission, so that late outputs match nothing
        self._cores: dict[int, _Core] = {}  # the live ones, by replica
        self._router = Router()

    def __len__(self) -> int:
        return len(self._choices)

    def load(self, replica: int) -> int:
        return len(core.choices) if (core := self._cores.get(replica)) else 0

    def add(self, choice: Choice) -> None:
        self._choices[choice] = None
        self._submit(choice)

    def end(self, choice: Choice, error: RequestError | None = None) -> None:
        """Every choice ends here: finished, failed, cancelled or timed out. Safe to repeat."""
        if choice.ended:
            return
        self._withdraw(choice)
        del self._choices[choice]
        choice.release_pixels()
        choice.ended, choice.error = True, error
        choice.trace.ended(len(choice.samples), choice.finish_reason is not None, error)
        if any(choice is core.alone for core in self._cores.values()):
            self._resubmit()
        # Without the cycle, what it shares with the core and the workers is freed with its reader.
        listener, choice.listener = choice.listener, _NOBODY
        listener.choice_changed(choice, 0)

    def connect(self, send: Callable[[Submit | Cancel], None], replica: int = 0) -> None:
        """A core is ready: submits the choices that were waiting for one."""
        self._cores[replica] = _Core(replica, send)
        self._resubmit()

    def disconnect(self, cause: str, replica: int = 0, from_outside: bool = True) -> bool:
        """A core has died, or failed to start. Returns whether a request was failed as the cause.

        Its choices move to the other replicas, except those that might crash them too.
        """
        culprit = None
        if core := self._cores.pop(replica, None):
            # A suspect is to blame only if this core never ran anything else.
            if core.submissions == 1 and [*core.choices] == [core.alone]:
                culprit = core.alone
            self._evacuate(core, from_outside)
        else:
            self._give_up_waiting_for(replica)
        if culprit:
            self._blame(culprit, cause)
        self._resubmit()
        return culprit is not None

    def apply(self, message: Scheduled | Outputs) -> None:
        if isinstance(message, Scheduled):
            self._apply_events(message.events)
        else:
            self._apply_outputs(message)

    def _evacuate(self, core: _Core, from_outside: bool) -> None:
        running = [choice for choice in core.choices if choice.reached_workers] or [*core.choices]
        # Nearly every crash that a request causes comes from its prompt: an image or a grammar.
        likely = {choice for choice in running if choice.trace.phase != "decode"} or {*running}
        for choice in running:
            choice.count_crash()
            if choice.suspect or (choice in likely and not from_outside):
                choice.home = core.replica
        for choice in [*core.choices]:
            self._requeue(choice, cancel=False)
        self._router.forget(core.replica)

    def _give_up_waiting_for(self, replica: int) -> None:
        """It may never come back. Its suspects go to a live one together, and the rest anywhere."""
        other = min(self._cores, key=self.load, default=replica)
        for choice in self._choices:
            if choice.home == replica:
                choice.home = other if choice.suspect else None

    def _blame(self, culprit: Choice, cause: str) -> None:
        for choice in self._choices:
            if choice.home in (None, culprit.home):
                choice.crashes_since_token = 0
        message = (
            f"This request crashed the engine {culprit.crashes} times, the last when it ran alone "
            f"({cause}). Other requests go on. Do not send it again unchanged."
        )
        self.end(culprit, EngineCrashed(message))

    def _apply_events(self, events: list[Event]) -> None:
        for event in events:
            if not (choice := self._submitted.get(event.request_id)):
                continue
            match event:
                case Admitted():
                    choice.reached_workers = True
                    choice.trace.admitted(event.cached_tokens, event.has_media)
                case Compiling():
                    choice.reached_workers = True
                case Preempted():
                    choice.trace.move("queue")
                    if event.needs_pixels and choice.pixels:
                        choice.pixels.require_all()
                        self._submit(choice, self._withdraw(choice, cancel=False))

    def _apply_outputs(self, message: Outputs) -> None:
        now = time.monotonic()
        for request_id, encoder_s in message.encoder_s.items():
            if choice := self._submitted.get(request_id):
                choice.trace.request.charge_step(encoder_s, now)
        for output in message.outputs:
            if not (choice := self._submitted.get(output.request_id)):
                continue
            choice.extend(output, now)
            choice.listener.choice_changed(choice, len(output.samples))
            if output.finish_reason and not choice.ended:
                self._finish(choice, output.finish_reason)
        if any(core.alone and not core.alone.suspect for core in self._cores.values()):
            self._resubmit()

    def _finish(self, choice: Choice, reason: FinishReason) -> None:
        self._withdraw(choice, cancel=False)
        if reason == "corrupt":
            message = (
                "The model's output for this request was not finite (NaN or infinity), so no token "
                "could be chosen. If it happens again, serve with --dtype float32."
            )
            self.end(choice, EngineCrashed(message))
        elif reason == "grammar":
            message = "The output format proved too complex to follow. Simplify its schema."
            self.end(choice, InvalidValue(message))
        else:
            choice.finish_reason = reason
            self.end(choice)

    def _resubmit(self) -> None:
        """Leaves a core that has suspects only the oldest, and submits all that may run."""
        suspects = {choice.home: choice for choice in reversed(self._choices) if choice.suspect}
        for core in self._cores.values():
            core.alone = suspects.get(core.replica)
            for choice in [each for each in core.choices if core.alone not in (None, each)]:
                self._requeue(choice)
        for choice in self._choices:
            self._submit(choice)

    def _submit(self, choice: Choice, core: _Core | None = None) -> None:
        if self._choices[choice]:
            return
        core, pixels = core or self._route(choice), choice.pixels
        if self._cores and not core:
            choice.release_pixels()  # or those that can run might wait for ever for memory
            return
        if pixels:  # with no core at all, they are decoded while one restarts
            if pixels.receiver not in (None, core):
                pixels.recall()
            choice.holds_pixels = True
            pixels.hold(choice, partial(self._pixels_restored, choice))
        items = pixels and pixels.items
        if not core or (pixels and not items):
            return
        place = self._choices[choice] = _Place(core, next(self._ids))
        self._submitted[place.request_id], core.choices[choice] = choice, None
        core.submissions += 1
        choice.trace.request.replica = core.replica
        output = [sample.token for sample in choice.samples]
        prompt, sampling = choice.prompt, choice.sampling
        core.send(Submit(place.request_id, prompt, sampling, items, output, choice.precedence))
        if pixels:
            pixels.sent(core)
        if len(self._cores) > 1:
            self._router.remember(prompt, core.replica)

    def _route(self, choice: Choice) -> _Core | None:
        allowed = [
            core
            for core in self._cores.values()
            if core.alone in (None, choice) and choice.home in (None, core.replica)
        ]
        if len(allowed) < 2:
            return next(iter(allowed), None)
        for core in allowed:
            if choice.pixels and choice.pixels.receiver is core:  # through a sibling
                return core
        loads = {core.replica: len(core.choices) for core in allowed}
        return self._cores[self._router.pick(choice.prompt, loads)]

    def _pixels_restored(self, choice: Choice, error: RequestError | None) -> None:
        if error:
            self.end(choice, error)
        elif choice.holds_pixels:
            self._submit(choice)

    def _requeue(self, choice: Choice, *, cancel: bool = True) -> None:
        self._withdraw(choice, cancel=cancel)
        choice.release_pixels()  # they were in that core
        choice.trace.move("queue")

    def _withdraw(self, choice: Choice, *, cancel: bool = True) -> _Core | None:
        if not (place := self._choices[choice]):
            return None
        del self._submitted[place.request_id], place.core.choices[choice]
        self._choices[choice], choice.reached_workers = None, False
        if cancel:
            place.core.send(Cancel(place.request_id))
        return place.core
