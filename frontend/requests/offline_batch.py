"""`AsyncEngine.batch`: answers any number of conversations, a bounded number at a time."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from itertools import count
from typing import Any, Protocol, cast

from ..errors import RequestError, ServerOverloaded, internal_error
from ..media import ImageSource
from ..outputs import Answer
from ..params.sampling import SamplingParams
from .generation import Generation

RETRY_PAUSE_S = 0.25

logger = logging.getLogger("vergence")

Messages = Sequence[dict[str, Any]]
# Messages, a question, or a question followed by its images.
BatchItem = Messages | str | tuple[str, *tuple[ImageSource | Sequence[ImageSource], ...]]


class OpensChats(Protocol):
    def open_chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Any
    ) -> AbstractAsyncContextManager[Generation]: ...


class BatchRunner:
    """All its batches share one limit on open items, so that they never fill the queue."""

    def __init__(self, engine: OpensChats, window: int, retry_for_s: float) -> None:
        self._engine = engine
        self._window = window
        self._open_items = asyncio.Semaphore(window)
        self._retry_for_s = retry_for_s

    async def run(
        self,
        items: Iterable[BatchItem] | AsyncIterable[BatchItem],
        params: SamplingParams | None,
        options: dict[str, Any],
    ) -> list[Answer | RequestError]:
        results: dict[int, Answer | RequestError] = {}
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
                    results[index] = await self._answer(_messages(item), params, options)

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(self._window):
                    workers.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [results[index] for index in range(len(results))]

    async def _answer(
        self, messages: Messages, params: SamplingParams | None, options: dict[str, Any]
    ) -> Answer | RequestError:
        now = asyncio.get_running_loop().time
        deadline = now() + self._retry_for_s
        while True:
            try:
                async with self._engine.open_chat(messages, params, **options) as generation:
                    return (await generation.collect())[0]
            except RequestError as error:
                if not isinstance(error, ServerOverloaded) or now() > deadline:
                    return error.detached()
            except Exception as error:  # even this must not cost the other items their answers
                logger.exception("An item of a batch failed in the frontend")
                return internal_error(error)
            await asyncio.sleep(RETRY_PAUSE_S)


async def _one_by_one(items: Iterable[BatchItem]) -> AsyncIterator[BatchItem]:
    for item in items:
        yield item


def _messages(item: Any) -> Messages:
    """Expands the short forms. Anything else is left for the prompt builder to validate."""
    match [item] if isinstance(item, str) else item:
        case [str(question), [*images]] | [str(question), *images]:
            parts = [{"type": "image", "image": image} for image in images]
            return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
        case _:
            return cast(Messages, item)
