"""Every open choice with its tokens so far, from which a new core resumes after a crash.

The journal is in memory: it outlives the core and the workers, but not the frontend.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from ...engine.protocol import (
    Admitted,
    Cancel,
    Compiling,
    Event,
    FinishReason,
    Outputs,
    Precedence,
    Preempted,
    PromptTokens,
    Sample,
    Sampling,
    Scheduled,
    Shared,
    Submit,
)
from ..errors import EngineCrashed, InvalidValue, RequestError
from ..telemetry.trace import ChoiceTrace
from .pixels import PromptPixels

SUSPECT_AFTER_CRASHES_WITHOUT_TOKEN = 2
SUSPECT_AFTER_CRASHES = 12  # catches a request that gains a token or two before each crash
TOKENS_TO_FORGIVE_CRASHES = 16


class Listener:
    def choice_changed(self, choice: "Choice", new_tokens: int) -> None:
        """Called when a choice has new tokens, and when it has ended."""


_NOBODY = Listener()


@dataclass(eq=False)
class Choice:
    """One of a prompt's n answers. Its reader keeps a cursor into `samples`: there is no queue."""

    prompt: Shared[PromptTokens]
    pixels: PromptPixels | None
    sampling: Sampling
    trace: ChoiceTrace
    listener: Listener
    precedence: Precedence = field(default_factory=Precedence)

    samples: list[Sample] = field(default_factory=list)
    embedding: bytes = b""
    accepted_predictions: int = 0
    rejected_predictions: int = 0
    finish_reason: FinishReason | None = None
    error: RequestError | None = None
    ended: bool = False

    reached_workers: bool = False  # of the current core
    holds_pixels: bool = False  # from when it is due in the core until its next token
    crashes_since_token: int = 0
    crashes: int = 0  # since it last gained TOKENS_TO_FORGIVE_CRASHES tokens between two
    length_at_crash: int = 0

    @property
    def suspect(self) -> bool:
        """Whether it has been running in so many crashes that it may be their cause."""
        return (
            self.crashes_since_token >= SUSPECT_AFTER_CRASHES_WITHOUT_TOKEN
            or self.crashes >= SUSPECT_AFTER_CRASHES
        )


class Journal:
    """Does no I/O. While there are suspects, the oldest runs alone until it produces a token."""

    def __init__(self) -> None:
        self._choices: dict[Choice, int | None] = {}  # oldest first, with its id in the core
        self._submitted: dict[int, Choice] = {}
        self._ids = count()  # one for each submission, so that late outputs match nothing
        self._send: Callable[[Submit | Cancel], None] | None = None
        self._submissions = 0  # to the current core
        self._alone: Choice | None = None

    def __len__(self) -> int:
        return len(self._choices)

    def add(self, choice: Choice) -> None:
        self._choices[choice] = None
        if not self._alone:
            self._submit(choice)

    def end(self, choice: Choice, error: RequestError | None = None) -> None:
        """Every choice ends here: finished, failed, cancelled or timed out. Safe to repeat."""
        if choice.ended:
            return
        self._withdraw(choice)
        del self._choices[choice]
        _release_pixels(choice)
        choice.ended, choice.error = True, error
        choice.trace.ended(len(choice.samples), choice.finish_reason is not None, error)
        if choice is self._alone:
            self._resubmit()
        # Without the cycle, what it shares with the core and the workers is freed with its reader.
        listener, choice.listener = choice.listener, _NOBODY
        listener.choice_changed(choice, 0)

    def connect(self, send: Callable[[Submit | Cancel], None]) -> None:
        """A core is ready: submits the open choices to it."""
        self._send, self._submissions = send, 0
        self._resubmit()

    def disconnect(self, cause: str) -> bool:
        """The core has died. Returns whether a request was found to be the cause, and failed."""
        # A suspect is to blame only if this core never ran anything else.
        submitted = list(self._submitted.values())
        culprit = self._alone if self._submissions == 1 and submitted == [self._alone] else None
        for choice in [choice for choice in submitted if choice.reached_workers] or submitted:
            choice.crashes_since_token += 1
            choice.crashes += 1
            choice.length_at_crash = len(choice.samples)
        self._send, self._alone, self._submissions = None, None, 0
        for choice in submitted:
            self._requeue(choice)
            _release_pixels(choice)  # they were in the core
        for choice in submitted:
            self._hold_pixels(choice)  # so that they are decoded while the engine restarts
        if culprit is None:
            return False
        for choice in self._choices:
            choice.crashes_since_token = 0
        message = (
            f"This request crashed the engine {culprit.crashes} times, the last when it ran alone "
            f"({cause}). Other requests go on. Do not send it again unchanged."
        )
        self.end(culprit, EngineCrashed(message))
        return True

    def apply(self, message: Scheduled | Outputs) -> None:
        if isinstance(message, Scheduled):
            self._apply_events(message.events)
        else:
            self._apply_outputs(message)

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
                        self._withdraw(choice, cancel=False)
                        self._submit(choice)

    def _apply_outputs(self, message: Outputs) -> None:
        now = time.monotonic()
        for request_id, encoder_s in message.encoder_s.items():
            if choice := self._submitted.get(request_id):
                choice.trace.request.charge_step(encoder_s, now)
        for output in message.outputs:
            if not (choice := self._submitted.get(output.request_id)):
                continue
            if output.samples or output.embedding:
                choice.samples += output.samples
                choice.embedding = output.embedding
                choice.trace.sampled(len(output.samples), now)
            if choice.holds_pixels:
                _release_pixels(choice)
            if output.predicted:
                choice.accepted_predictions += output.predicted[0]
                choice.rejected_predictions += output.predicted[1]
            choice.crashes_since_token = 0
            if len(choice.samples) >= choice.length_at_crash + TOKENS_TO_FORGIVE_CRASHES:
                choice.crashes = 0
            choice.listener.choice_changed(choice, len(output.samples))
            if output.finish_reason and not choice.ended:
                self._finish(choice, output.finish_reason)
        if self._alone and not self._alone.suspect:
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
        """Leaves only the oldest suspect in the core or, if there is none, submits everything."""
        self._alone = next((choice for choice in self._choices if choice.suspect), None)
        wanted = dict.fromkeys([self._alone] if self._alone else self._choices)
        for choice in [choice for choice in self._choices if choice not in wanted]:
            self._requeue(choice)
            _release_pixels(choice)  # or the suspect could wait for ever for memory
        for choice in wanted:
            self._submit(choice)

    def _submit(self, choice: Choice) -> None:
        if self._choices[choice] is not None:
            return
        self._hold_pixels(choice)
        items = choice.pixels and choice.pixels.items
        if self._send is None or (choice.pixels and not items):
            return
        request_id = self._choices[choice] = next(self._ids)
        self._submitted[request_id] = choice
        self._submissions += 1
        output = [sample.token for sample in choice.samples]
        self._send(
            Submit(request_id, choice.prompt, choice.sampling, items, output, choice.precedence)
        )
        if choice.pixels:
            choice.pixels.sent()

    def _hold_pixels(self, choice: Choice) -> None:
        if choice.pixels:
            choice.holds_pixels = True
            choice.pixels.hold(choice, partial(self._pixels_restored, choice))

    def _pixels_restored(self, choice: Choice, error: RequestError | None) -> None:
        if error:
            self.end(choice, error)
        elif choice.holds_pixels:
            self._submit(choice)

    def _requeue(self, choice: Choice) -> None:
        self._withdraw(choice)
        choice.trace.move("queue")

    def _withdraw(self, choice: Choice, *, cancel: bool = True) -> None:
        if (request_id := self._choices[choice]) is not None:
            del self._submitted[request_id]
            self._choices[choice], choice.reached_workers = None, False
            if cancel and self._send:
                self._send(Cancel(request_id))


def _release_pixels(choice: Choice) -> None:
    if choice.pixels and choice.holds_pixels:
        choice.holds_pixels = False
        choice.pixels.release(choice)
