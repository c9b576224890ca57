"""Reads JSON request bodies within limits of size, shape and time."""

import asyncio
import codecs
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import msgspec
from starlette.requests import Request

from ..apis.json_limits import MAX_BODY_BYTES, MIB, JsonLimiter
from ..errors import InvalidValue, RequestTimeout, RequestTooLarge, ServerOverloaded

MAX_HELD_BYTES = 2 * MAX_BODY_BYTES  # of all bodies together
BODY_TIMEOUT_S = 30.0  # and one more second for each MIN_BYTES_PER_S received
MIN_BYTES_PER_S = 1 << 15


class BodyBudget:
    """Bounds the bytes of all the bodies that open requests hold."""

    def __init__(self) -> None:
        self.held = 0

    @contextmanager
    def reader(self, request: Request) -> Generator["BodyReader"]:
        reader = BodyReader(request, self)
        try:
            yield reader
        finally:
            self.held -= reader.size


class BodyReader:
    def __init__(self, request: Request, budget: BodyBudget) -> None:
        self.size = 0
        self._request = request
        self._budget = budget

    async def json_object(self) -> dict[str, Any]:
        body = await self._read()
        try:
            content = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InvalidValue(f"The body is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(content, dict):
            raise InvalidValue("The body must be a JSON object.")
        return content

    async def _read(self) -> bytes:
        _check_size(int(self._request.headers.get("content-length", 0)))
        chunks, limiter, began = [], JsonLimiter(), asyncio.get_running_loop().time()
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S) as deadline:
                async for chunk in self._request.stream():
                    self._charge(len(chunk))
                    limiter.feed(chunk)
                    chunks.append(chunk)
                    deadline.reschedule(began + BODY_TIMEOUT_S + self.size / MIN_BYTES_PER_S)
        except TimeoutError:
            raise RequestTimeout(f"The body stopped arriving after {self.size} bytes.") from None
        return b"".join(chunks)

    def _charge(self, count: int) -> None:
        _check_size(self.size + count)
        if self._budget.held + count > MAX_HELD_BYTES:
            raise ServerOverloaded(
                f"Open requests hold {MAX_HELD_BYTES // MIB} MiB of bodies, which is the limit. "
                "Try again shortly."
            )
        self.size += count
        self._budget.held += count


def _check_size(count: int) -> None:
    if count > MAX_BODY_BYTES:
        raise RequestTooLarge(
            f"The body has at least {count} bytes, and the limit is {MAX_BODY_BYTES // MIB} MiB. "
            "Send smaller images, or send them by URL."
        )
