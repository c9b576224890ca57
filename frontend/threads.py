"""A small thread pool for input processing that would block the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar, TypeVarTuple

from .errors import ServerOverloaded, shutting_down

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

POOL_SIZE = 4  # more would only compete with the event loop for the GIL
TIMEOUT_S = 120.0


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
    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(POOL_SIZE, name)
        self._closed = False

    async def run(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """If the caller is cancelled, work that has not begun is dropped."""
        if self._closed:
            raise shutting_down()
        async with input_deadline():
            return await asyncio.wrap_future(self._executor.submit(function, *arguments))

    def close(self) -> None:
        self._closed = True
        self._executor.shutdown(wait=False)
