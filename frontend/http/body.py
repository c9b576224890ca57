"""Reads JSON request bodies within limits of size, shape and time."""

import codecs
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import msgspec
from starlette.requests import Request

from ..apis.json_limits import MAX_BODY_BYTES, MIB, JsonLimiter
from ..errors import InvalidValue, RequestTooLarge
from .transfer import Transfer, TransferPool

MAX_HELD_BYTES = 2 * MAX_BODY_BYTES  # of all bodies together
# More room, for bodies no larger than a chat with a photo. A body that has arrived is never
# evicted, so without this two large ones that wait for their images could shut out every chat.
RESERVE_BYTES, SMALL_BODY_BYTES = 64 * MIB, 8 * MIB


class BodyBudget(TransferPool):
    """Bounds the bytes of all the bodies that open requests hold."""

    def __init__(self) -> None:
        full = f"Open requests hold {MAX_HELD_BYTES // MIB} MiB of bodies, which is the limit."
        super().__init__(MAX_HELD_BYTES, full)

    @contextmanager
    def reader(self, request: Request) -> Generator["BodyReader"]:
        reader = BodyReader(request, self)
        try:
            yield reader
        finally:
            reader.release()


class BodyReader:
    def __init__(self, request: Request, budget: BodyBudget) -> None:
        self._transfer = Transfer(request)
        self._budget = budget

    async def json_object(self) -> dict[str, Any]:
        text = await self._read()
        try:
            content = msgspec.json.decode(text)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InvalidValue(f"The body is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(content, dict):
            raise InvalidValue("The body must be a JSON object.")
        return content

    def release(self, keep: int = 0) -> None:
        """Returns the body's bytes to the budget, except for `keep` of them."""
        self._budget.release(self._transfer, keep)

    async def _read(self) -> bytearray:
        transfer, limiter, text = self._transfer, JsonLimiter(), bytearray()
        _check_size(transfer.length)
        async for chunk in transfer.chunks():
            _check_size(total := max(transfer.length, transfer.received))
            reserve = RESERVE_BYTES if total <= SMALL_BODY_BYTES else 0
            await self._budget.take(transfer, len(chunk), total, reserve)
            limiter.feed(chunk)
            text += chunk
        if text.startswith(codecs.BOM_UTF8):
            del text[: len(codecs.BOM_UTF8)]  # removeprefix would copy it all
        return text


def _check_size(count: int) -> None:
    if count > MAX_BODY_BYTES:
        raise RequestTooLarge(
            f"The body has at least {count} bytes, and the limit is {MAX_BODY_BYTES // MIB} MiB. "
            "Send smaller images, or send them by URL."
        )
