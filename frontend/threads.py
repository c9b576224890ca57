"""A small thread pool for input processing that would block the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar, TypeVarTuple

from ..engine.fair_queue import FairQueue
from .errors import ServerOverloaded, shutting_down

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

POOL_SIZE = 4  # more would only compete with the event loop for the GIL
SPARE_THREADS, SPARE_AFTER_S = 8, 0.1  # for requests that slow work keeps waiting
TIMEOUT_S = 120.0
QUICK_BYTES = 1 << 19  # are decoded or hashed in less time than a thread takes to wake and reply


@asynccontextmanager
async def input_deadline() -> AsyncIterator[None]:
    """Bounds one step of processing a request's input, including its wait in a queue."""
    try:
        async with asyncio.timeout(TIMEOUT_S):
            yield
    except TimeoutError:
        raise ServerOverloaded(
            f"The request's input was not read within {TIMEOUT_S:g} s. Try again later."
        ) from None


class Threads:
    def __init__(self, name: str, size: int = POOL_SIZE, spares: int = SPARE_THREADS) -> None:
        self._executor = ThreadPoolExecutor(size + spares, name)
        self._queue = FairQueue(size, spares, SPARE_AFTER_S)
        self._closed = False

    async def run(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """If the caller is cancelled, work that has not begun is dropped."""
        async with input_deadline():
            turn = await self._queue.acquire(None)
            with turn.released_on_error():
                if self._closed:
                    raise shutting_down()
                work = asyncio.wrap_future(self._executor.submit(function, *arguments))

            def finished(_: object) -> None:
                turn.release()
                work.exception()  # marks it as retrieved, in case the caller was cancelled

            work.add_done_callback(finished)  # a thread cannot be interrupted, so it keeps its turn
            return await asyncio.shield(work)

    async def scan(
        self, size: int, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """For work that only passes over `size` bytes. A little is done on the spot."""
        return function(*arguments) if size <= QUICK_BYTES else await self.run(function, *arguments)

    def close(self) -> None:
        self._closed = True
        self._executor.shutdown(wait=False)
