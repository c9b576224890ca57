"""`AsyncEngine.batch` and `embed`: any number of items, a bounded number at a time."""

import asyncio
import logging
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from itertools import count
from typing import Any, TypeVar, cast

from PIL import Image

from ..errors import RequestError, ServerOverloaded, internal_error
from ..media import ImageSource

RETRY_PAUSE_S = 0.25

logger = logging.getLogger("vergence")

Messages = Sequence[dict[str, Any]]
# Messages, a question, or a question followed by its images.
BatchItem = Messages | str | tuple[str, *tuple[ImageSource | Sequence[ImageSource], ...]]
# There a string is a text by itself, and an image needs no question.
EmbedItem = BatchItem | Image.Image | os.PathLike | bytes
Item = TypeVar("Item")
Result = TypeVar("Result")


class BatchRunner:
    """All its batches share one limit on open items, so that they never fill the queue."""

    def __init__(self, window: int, retry_for_s: float) -> None:
        self._window = window
        self._open_items = asyncio.Semaphore(window)
        self._retry_for_s = retry_for_s

    async def run(
        self, items: Iterable[Item] | AsyncIterable[Item], ask: Callable[[Item], Awaitable[Result]]
    ) -> list[Result | RequestError]:
        results: dict[int, Result | RequestError] = {}
        # Read as needed, so a generator may open images lazily.
        pending = aiter(items if isinstance(items, AsyncIterable) else _one_by_one(items))
        reading, indices = asyncio.Lock(), count()

        async def work() -> None:
            while True:
                async with reading:
                    try:
                        item, index = await anext(pending), next(indices)
                    except StopAsyncIteration:
                        return
                async with self._open_items:
                    results[index] = await self._answer(item, ask)

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(self._window):
                    workers.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [results[index] for index in range(len(results))]

    async def _answer(
        self, item: Item, ask: Callable[[Item], Awaitable[Result]]
    ) -> Result | RequestError:
        now = asyncio.get_running_loop().time
        deadline = now() + self._retry_for_s
        while True:
            try:
                return await ask(item)
            except RequestError as error:
                if not isinstance(error, ServerOverloaded) or now() > deadline:
                    return error.detached()
            except Exception as error:  # even this must not cost the other items their answers
                logger.exception("An item of a batch failed in the frontend")
                return internal_error(error)
            await asyncio.sleep(RETRY_PAUSE_S)


async def _one_by_one(items: Iterable[Item]) -> AsyncIterator[Item]:
    for item in items:
        yield item


def messages_of(item: Any) -> Messages:
    """Expands the short forms. Anything else is left for the prompt builder to validate."""
    match [item] if isinstance(item, str) else item:
        case Image.Image() | os.PathLike() | bytes():
            return [{"role": "user", "content": [{"type": "image", "image": item}]}]
        case [str(question), [*images]] | [str(question), *images]:
            parts = [{"type": "image", "image": image} for image in images]
            return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
        case _:
            return cast(Messages, item)
