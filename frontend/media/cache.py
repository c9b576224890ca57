"""An LRU cache in which concurrent misses of one key share one computation."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


@dataclass
class _Pending(Generic[Value]):
    task: asyncio.Task[Value]
    waiters: int = 0


class SharedCache(Generic[Value]):
    """Holds up to `capacity` bytes. Failures are not cached."""

    def __init__(self, capacity: int) -> None:
        self.used = 0
        self._capacity = capacity
        self._values: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._pending: dict[Hashable, _Pending[Value]] = {}

    def peek(self, key: Hashable) -> Value | None:
        if key not in self._values:
            return None
        self._values.move_to_end(key)
        return self._values[key][0]

    async def get(
        self, key: Hashable, size: int, compute: Callable[[], Coroutine[Any, Any, Value]]
    ) -> Value:
        """Callers with one key share one `compute`, which is cancelled if all of them are."""
        if key in self._values:
            self._values.move_to_end(key)
            return self._values[key][0]
        if key not in self._pending:
            self._pending[key] = _Pending(asyncio.create_task(compute()))
        pending = self._pending[key]
        pending.waiters += 1
        try:
            await asyncio.wait([pending.task])
        finally:
            pending.waiters -= 1
            if not pending.waiters:
                del self._pending[key]
                if not pending.task.done():
                    pending.task.cancel()
                elif not pending.task.cancelled() and pending.task.exception() is None:
                    self.put(key, pending.task.result(), size)
        return pending.task.result()

    def put(self, key: Hashable, value: Value, size: int) -> None:
        if size <= self._capacity and key not in self._values:
            self._values[key] = value, size
            self.used += size
            while self.used > self._capacity:
                _, (_, evicted_size) = self._values.popitem(last=False)
                self.used -= evicted_size
