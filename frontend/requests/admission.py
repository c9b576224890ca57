"""The count of open requests: its bound, their deadlines, and closing the door."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import asynccontextmanager, contextmanager, suppress

from ..errors import EngineUnavailable, InvalidValue, RequestError, RequestTimeout, ServerOverloaded

MAX_HELD_LOGPROBS = 1 << 21  # some hundreds of bytes each, by the time that they are JSON


class Ticket:
    """One prompt's place. Whatever stage it is in says how it can be ended."""

    def __init__(self, owner: object) -> None:
        self.owner = owner  # the same for all prompts of a list
        self.on_abort: Callable[[RequestError], None] = lambda error: None
        self.logprobs = 0

    @asynccontextmanager
    async def interruptible(self) -> AsyncGenerator[None]:
        """Makes an abort interrupt the block, which then raises the abort's error."""
        errors: list[RequestError] = []

        def interrupt(error: RequestError) -> None:
            if not errors:
                errors.append(error)
                scope.reschedule(0)

        try:
            async with asyncio.timeout(None) as scope:
                self.on_abort = interrupt
                yield
        except TimeoutError:
            if not errors:
                raise
        finally:
            self.on_abort = lambda error: None
        if errors:
            raise errors[0]


class Admission:
    def __init__(self, capacity: int, timeout_s: float) -> None:
        self.refusal: str | None = "The engine has not started. Use `async with AsyncEngine(...)`."
        self._capacity = capacity
        self._timeout_s = timeout_s
        self._tickets: set[Ticket] = set()
        self._answers = 0
        self._logprobs = 0
        self._empty = asyncio.Event()

    def __len__(self) -> int:
        return len(self._tickets)

    @contextmanager
    def admit(self, answers: int, owner: object) -> Generator[Ticket]:
        if self.refusal:
            raise EngineUnavailable(self.refusal)
        if self._answers and self._answers + answers > self._capacity:
            raise ServerOverloaded(
                f"The server has {self._answers} requests open, and its limit is {self._capacity}. "
                "Try again shortly, or raise --max-queued-requests."
            )
        ticket = Ticket(owner)
        timer = asyncio.get_running_loop().call_later(self._timeout_s, self._expire, ticket)
        self._tickets.add(ticket)
        self._answers += answers
        self._empty.clear()
        try:
            yield ticket
        finally:
            timer.cancel()
            self._tickets.remove(ticket)
            self._answers -= answers
            self._logprobs -= ticket.logprobs
            if not self._tickets:
                self._empty.set()

    def hold_logprobs(self, ticket: Ticket, count: int) -> None:
        """Notes how many a prompt has by now. Past the limit, ends the request with the most."""
        grew = count > ticket.logprobs
        self._logprobs += count - ticket.logprobs
        ticket.logprobs = count
        if not grew or self._logprobs <= MAX_HELD_LOGPROBS:
            return
        held: Counter[object] = Counter()
        for each in self._tickets:
            held[each.owner] += each.logprobs
        # An ended request keeps its own while its reader stalls, so at some point none may grow.
        full = self._logprobs > 2 * MAX_HELD_LOGPROBS
        owner = ticket.owner if full else max(held, key=held.__getitem__)
        its_own_doing = held[owner] > MAX_HELD_LOGPROBS // 2  # so a retry would not help
        error = (InvalidValue if its_own_doing else ServerOverloaded)(
            f"Open requests may hold {MAX_HELD_LOGPROBS} logprobs together, and this one has "
            f"{held[owner]}. Lower top_logprobs, n or max_tokens."
        )
        for each in self._tickets:
            if each.owner is owner:
                each.on_abort(error)

    async def wait_until_empty(self, timeout_s: float) -> None:
        if self._tickets:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._empty.wait(), timeout_s)

    def abort_all(self, reason: str) -> None:
        """Ends every open request, and refuses new ones, with this message."""
        self.refusal = reason
        for ticket in self._tickets:
            ticket.on_abort(EngineUnavailable(reason))

    def _expire(self, ticket: Ticket) -> None:
        message = (
            f"The request was not finished within {self._timeout_s:g} s. "
            "Ask for less, or raise --request-timeout."
        )
        ticket.on_abort(RequestTimeout(message))
