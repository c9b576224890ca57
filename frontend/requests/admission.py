"""Bounds the open requests: how many there are, how long each takes, and what they hold."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Generator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Protocol

from ..errors import EngineUnavailable, InvalidValue, RequestError, RequestTimeout, ServerOverloaded

MAX_HELD_LOGPROBS = 1 << 21  # some hundreds of bytes each, by the time that they are JSON
# Of grammars and token rules. Those of an ordinary size are bounded by the number of requests.
MAX_HELD_RULE_BYTES, ORDINARY_RULE_BYTES = 128 << 20, 64 << 10


class Abortable(Protocol):
    def end(self, error: RequestError | None = None) -> None: ...


class Slot:
    """One prompt's place among the open requests. Aborting it stops whichever stage it is in."""

    def __init__(self, admission: "Admission", owner: object) -> None:
        self.owner = owner  # the same for all prompts of one request
        self.logprobs = 0
        self.generation: Abortable | None = None  # once the prompt is built
        self._admission = admission
        self._preprocessing: asyncio.Timeout | None = None
        self._error: RequestError | None = None

    def abort(self, error: RequestError) -> None:
        if self.generation:
            self.generation.end(error)
        elif self._preprocessing and not self._error:
            self._error = error
            self._preprocessing.reschedule(0)

    @asynccontextmanager
    async def interruptible(self) -> AsyncGenerator[None]:
        """An abort cancels this block, which then raises the abort's error."""
        try:
            async with asyncio.timeout(None) as self._preprocessing:
                yield
        except TimeoutError:
            if not self._error:
                raise
        finally:
            self._preprocessing = None
        if self._error:
            raise self._error

    def hold_logprobs(self, count: int) -> None:
        self._admission.hold_logprobs(self, count)


class Admission:
    def __init__(self, capacity: int, timeout_s: float) -> None:
        self._refusal: str | None = None
        self._capacity = capacity
        self._timeout_s = timeout_s
        self._slots: set[Slot] = set()
        self._choices = 0
        self._logprobs = 0
        self._rule_bytes = 0
        self._empty = asyncio.Event()

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def refusal(self) -> str | None:
        """Why new requests are refused, if they are."""
        return self._refusal

    def refuse_new(self, reason: str) -> None:
        self._refusal = reason

    def accept_new(self) -> None:
        self._refusal = None

    def abort_all(self, reason: str) -> None:
        """Ends every open request, and refuses new ones, with this message."""
        self.refuse_new(reason)
        for slot in self._slots:
            slot.abort(EngineUnavailable(reason))

    async def wait_until_empty(self, timeout_s: float) -> None:
        if self._slots:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._empty.wait(), timeout_s)

    @contextmanager
    def admit(self, choices: int, owner: object = None) -> Generator[Slot]:
        if self._refusal:
            raise EngineUnavailable(self._refusal)
        if self._choices and self._choices + choices > self._capacity:
            raise ServerOverloaded(
                f"The server has {self._choices} requests open, and its limit is {self._capacity}. "
                "Try again shortly, or raise --max-queued-requests."
            )
        slot = Slot(self, owner)
        timer = asyncio.get_running_loop().call_later(self._timeout_s, self._expire, slot)
        self._slots.add(slot)
        self._choices += choices
        self._empty.clear()
        try:
            yield slot
        finally:
            timer.cancel()
            self._slots.remove(slot)
            self._choices -= choices
            self._logprobs -= slot.logprobs
            slot.owner = slot.generation = None  # a Generation may outlive its request
            if not self._slots:
                self._empty.set()

    @contextmanager
    def hold_rules(self, size: int) -> Generator[None]:
        size = size if size > ORDINARY_RULE_BYTES else 0
        if self._rule_bytes + size > MAX_HELD_RULE_BYTES:
            raise ServerOverloaded(
                f"Open requests hold {self._rule_bytes >> 20} MiB of large schemas, logit_bias and "
                "token lists, which is near the limit. Try again shortly."
            )
        self._rule_bytes += size
        try:
            yield
        finally:
            self._rule_bytes -= size

    def hold_logprobs(self, slot: Slot, count: int) -> None:
        """Records how many a prompt holds. Past the limit, aborts the request that holds most."""
        if slot not in self._slots:  # a Generation may be read after its block has ended
            return
        grew = count > slot.logprobs
        self._logprobs += count - slot.logprobs
        slot.logprobs = count
        if not grew or self._logprobs <= MAX_HELD_LOGPROBS:
            return
        held: Counter[object] = Counter()
        for each in self._slots:
            held[each.owner] += each.logprobs
        # An aborted request frees nothing while its reader stalls. So at twice the limit, any
        # request that grows is aborted.
        hard_limit_reached = self._logprobs > 2 * MAX_HELD_LOGPROBS
        victim = slot.owner if hard_limit_reached else max(held, key=held.__getitem__)
        retry_could_succeed = held[victim] <= MAX_HELD_LOGPROBS // 2
        error = (ServerOverloaded if retry_could_succeed else InvalidValue)(
            f"Open requests may hold {MAX_HELD_LOGPROBS} logprobs together, and this one has "
            f"{held[victim]}. Lower top_logprobs, n or max_tokens."
        )
        for each in self._slots:
            if each.owner is victim:
                each.abort(error)

    def _expire(self, slot: Slot) -> None:
        message = (
            f"The request was not finished within {self._timeout_s:g} s. "
            "Ask for less, or raise --request-timeout."
        )
        slot.abort(RequestTimeout(message))
