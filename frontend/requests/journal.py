"""Every open request with its tokens so far: what lets a new core carry on where one died."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from ...engine.protocol import (
    Cancel,
    EncoderItem,
    FinishReason,
    MediaSpan,
    Outputs,
    Sample,
    Sampling,
    Started,
    Submit,
)
from ..errors import EngineCrashed, InvalidValue, RequestError
from ..telemetry.trace import Lane

SUSPECT_AFTER_STRIKES = 2
SUSPECT_AFTER_CRASHES = 12  # catches a request that gains a token or two before each crash
TOKENS_TO_FORGIVE_CRASHES = 16


@dataclass(eq=False)
class Entry:
    """One answer in the making. Its reader keeps a cursor into `samples`: there is no queue."""

    prompt: list[int]
    spans: list[MediaSpan]
    items: list[EncoderItem]
    sampling: Sampling
    on_change: Callable[[], None]
    background: bool = False
    lane: Lane = field(default_factory=Lane)

    samples: list[Sample] = field(default_factory=list)
    cached_tokens: int | None = None
    finish_reason: FinishReason | None = None
    error: RequestError | None = None
    ended: bool = False

    started: bool = False  # whether it has reached the present workers
    strikes: int = 0  # crashes since its last token
    crashes: int = 0  # since it last made real headway
    length_at_crash: int = 0

    @property
    def suspect(self) -> bool:
        return self.strikes >= SUSPECT_AFTER_STRIKES or self.crashes >= SUSPECT_AFTER_CRASHES


class Journal:
    """Does no I/O. While there are suspects, the oldest runs alone until a token clears it."""

    def __init__(self) -> None:
        self._entries: dict[Entry, int | None] = {}  # oldest first, with its id in the core
        self._submitted: dict[int, Entry] = {}
        self._ids = count()  # one for each submission, so that late outputs match nothing
        self._send: Callable[[Submit | Cancel], None] | None = None
        self._submissions = 0  # to the present core
        self._isolated: Entry | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def lane_of(self, request_id: int) -> Lane | None:
        entry = self._submitted.get(request_id)
        return entry and entry.lane

    def add(self, entry: Entry) -> None:
        self._entries[entry] = None
        if not self._isolated:
            self._submit(entry)

    def end(self, entry: Entry, error: RequestError | None = None) -> None:
        """The one way out: finished, failed, cancelled or timed out. Safe to call again."""
        if entry.ended:
            return
        self._withdraw(entry)
        del self._entries[entry]
        entry.ended, entry.error, entry.items = True, error, []
        entry.lane.end(len(entry.samples), entry.finish_reason is not None, error)
        if entry is self._isolated:
            self._resubmit()
        entry.on_change()

    def connect(self, send: Callable[[Submit | Cancel], None]) -> None:
        """A core is ready."""
        self._send, self._submissions = send, 0
        self._resubmit()

    def disconnect(self, cause: str) -> bool:
        """The core has died. Returns whether a request was found to be the cause, and failed."""
        # Alone means that this core never saw another, whose last step might have been to blame.
        culprit = self._isolated if self._submissions == 1 else None
        present = list(self._submitted.values())
        for entry in [entry for entry in present if entry.started] or present:
            entry.strikes += 1
            entry.crashes += 1
            entry.length_at_crash = len(entry.samples)
        self._send, self._isolated, self._submissions = None, None, 0
        for entry in present:
            self._put_back(entry)
        if culprit is None:
            return False
        for entry in self._entries:
            entry.strikes = 0
        message = (
            f"This request crashed the engine {culprit.crashes} times, the last when it ran alone "
            f"({cause}). Other requests go on. Do not send it again unchanged."
        )
        self.end(culprit, EngineCrashed(message))
        return True

    def apply(self, message: Started | Outputs) -> None:
        if isinstance(message, Started):
            for request_id, cached_tokens in message.cached_tokens.items():
                if entry := self._submitted.get(request_id):
                    entry.started = True
                    if entry.cached_tokens is None:
                        entry.cached_tokens = cached_tokens
            return
        for output in message.outputs:
            if entry := self._submitted.get(output.request_id):
                entry.samples += output.samples
                entry.strikes = 0
                if len(entry.samples) >= entry.length_at_crash + TOKENS_TO_FORGIVE_CRASHES:
                    entry.crashes = 0
                if output.finish_reason:
                    self._finish(entry, output.finish_reason)
                else:
                    entry.on_change()
        if self._isolated and not self._isolated.suspect:
            self._resubmit()

    def _finish(self, entry: Entry, reason: FinishReason) -> None:
        self._withdraw(entry, cancel=False)
        if reason == "corrupt":
            message = (
                "The model's output for this request was not finite (NaN or infinity), so no token "
                "could be chosen. If it happens again, serve with --dtype float32."
            )
            self.end(entry, EngineCrashed(message))
        elif reason == "grammar":
            message = "The output format proved too complex to follow. Simplify its schema."
            self.end(entry, InvalidValue(message))
        else:
            entry.finish_reason = reason
            self.end(entry)

    def _resubmit(self) -> None:
        """Makes the core hold the oldest suspect alone or, if there is none, everything."""
        self._isolated = next((entry for entry in self._entries if entry.suspect), None)
        wanted = dict.fromkeys([self._isolated] if self._isolated else self._entries)
        for entry in [entry for entry in self._submitted.values() if entry not in wanted]:
            self._put_back(entry)
        for entry in wanted:
            self._submit(entry)

    def _submit(self, entry: Entry) -> None:
        if self._send is None or self._entries[entry] is not None:
            return
        request_id = self._entries[entry] = next(self._ids)
        self._submitted[request_id] = entry
        self._submissions += 1
        tokens = entry.prompt + [sample.token for sample in entry.samples]
        rest = (entry.spans, entry.items, entry.sampling, entry.background)
        self._send(Submit(request_id, tokens, len(entry.prompt), *rest))

    def _put_back(self, entry: Entry) -> None:
        self._withdraw(entry)
        entry.lane.move("queue")

    def _withdraw(self, entry: Entry, *, cancel: bool = True) -> None:
        if (request_id := self._entries[entry]) is not None:
            del self._submitted[request_id]
            self._entries[entry], entry.started = None, False
            if cancel and self._send:
                self._send(Cancel(request_id))
