"""A few threads for work that would hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from .errors import EngineUnavailable, ServerOverloaded

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

THREADS = 4  # more would only fight the event loop for the GIL
TIMEOUT_S = 120.0


class Threads:
    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(THREADS, name)
        self._closed = False

    async def run(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """If the caller is cancelled, work that has not begun is dropped."""
        if self._closed:
            raise EngineUnavailable("The engine is shutting down.")
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await asyncio.wrap_future(self._executor.submit(function, *arguments))
        except TimeoutError:
            raise ServerOverloaded(
                f"The request's input was not read within {TIMEOUT_S:g} s. Try again later."
            ) from None

    def close(self) -> None:
        self._closed = True
        self._executor.shutdown(wait=False)
