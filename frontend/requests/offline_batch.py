"""Answers any number of conversations, a few at a time."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from itertools import count
from typing import Any, cast

from ..errors import RequestError, ServerOverloaded, internal_error
from ..media import ImageSource
from ..outputs import Answer

RETRY_PAUSE_S = 0.25

logger = logging.getLogger("vergence")

Messages = Sequence[dict[str, Any]]
# Messages, a question, or a question followed by its images.
BatchItem = Messages | str | tuple[str, *tuple[ImageSource | Sequence[ImageSource], ...]]


class BatchRunner:
    """All its batches share one window, so that together they never fill the queue."""

    def __init__(self, window: int, patience_s: float) -> None:
        self._window = window
        self._places = asyncio.Semaphore(window)
        self._patience_s = patience_s

    async def run(
        self,
        items: Iterable[BatchItem] | AsyncIterable[BatchItem],
        answer: Callable[[Messages], Awaitable[Answer]],
    ) -> list[Answer | RequestError]:
        results: dict[int, Answer | RequestError] = {}
        # Drawn as needed, so a generator may open images lazily.
        pending = aiter(items if isinstance(items, AsyncIterable) else _one_by_one(items))
        drawing, indices = asyncio.Lock(), count()

        async def work() -> None:
            while True:
                async with drawing:
                    try:
                        item, index = await anext(pending), next(indices)
                    except StopAsyncIteration:
                        return
                async with self._places:
                    results[index] = await self._attempt(answer, _messages(item))

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(self._window):
                    workers.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [results[index] for index in range(len(results))]

    async def _attempt(
        self, answer: Callable[[Messages], Awaitable[Answer]], messages: Messages
    ) -> Answer | RequestError:
        now = asyncio.get_running_loop().time
        deadline = now() + self._patience_s
        while True:
            try:
                return await answer(messages)
            except RequestError as error:
                if not isinstance(error, ServerOverloaded) or now() > deadline:
                    # A copy, since the original's traceback holds the images.
                    return type(error)(error.message, error.param)
            except Exception as error:  # even this must not cost the other items their answers
                logger.exception("An item of a batch failed in the frontend")
                return internal_error(error)
            await asyncio.sleep(RETRY_PAUSE_S)


async def _one_by_one(items: Iterable[BatchItem]) -> AsyncIterator[BatchItem]:
    for item in items:
        yield item


def _messages(item: Any) -> Messages:
    """What has none of the short forms is left for the prompt builder to judge."""
    match [item] if isinstance(item, str) else item:
        case [str(question), [*images]] | [str(question), *images]:
            parts = [{"type": "image", "image": image} for image in images]
            return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
        case _:
            return cast(Messages, item)
