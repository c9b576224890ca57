"""Coroutines that succeed or fail together."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

Result = TypeVar("Result")


async def all_or_none(calls: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """The first error is raised alone, once the other calls have been cancelled and have ended."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [*map(group.create_task, calls)]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
