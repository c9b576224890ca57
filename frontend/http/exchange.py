"""One HTTP exchange: ends when its client leaves, and always answers in OpenAI's form."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..apis.openai.responses import Json, error_json
from ..errors import (
    EngineCrashed,
    EngineUnavailable,
    RequestError,
    RequestTimeout,
    ServerOverloaded,
    internal_error,
)
from .body import BodyBudget

KEEP_ALIVE_S = 2.0
LAST_WRITE_S = 10.0  # beyond the request's own timeout, for a client that has stopped reading
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

logger = logging.getLogger("vergence")


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: RequestError) -> Response:
    response = json_response(error_json(error), error.status)
    if isinstance(error, ServerOverloaded | EngineUnavailable):
        response.headers["retry-after"] = "1"
    elif isinstance(error, EngineCrashed):
        response.headers["x-should-retry"] = "false"  # OpenAI's clients would send it twice more
    return response


class Exchange:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, bodies: BodyBudget, timeout_s: float
    ) -> None:
        self.request_id: str | None = scope.get("request_id")
        self._asgi = (scope, receive, send)
        self._send = send
        self._bodies = bodies
        self._timeout_s = timeout_s
        self._streaming = False
        self._wrote_lately = False

    async def handle_json(
        self,
        handle: Callable[[dict[str, Any]], Awaitable[None]],
        receiving: AbstractContextManager[None],
    ) -> None:
        """Reads the body within `receiving`, and cancels its handler if the client leaves."""
        scope, receive, _ = self._asgi
        with suppress(ClientDisconnect), self._bodies.reader(Request(scope, receive)) as reader:
            with receiving:
                body = await reader.json_object()
            async with _until_disconnect(receive, self._timeout_s):
                await handle(body)

    async def respond(self, content: object) -> None:
        await json_response(content)(*self._asgi)

    async def stream(self, events: AsyncIterable[Json]) -> None:
        """Server-sent events, with comments in any pause so that no proxy or client gives up."""
        self._streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            async for event in events:
                await self._write(_event(event))
        finally:
            keeping_alive.cancel()
        await self._write(b"data: [DONE]\n\n", last=True)

    async def fail(self, error: RequestError) -> None:
        if self._streaming:
            await self._write(_event(error_json(error)), last=True)
        else:
            await error_response(error)(*self._asgi)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_S / 2)
            if not self._wrote_lately:
                await self._write(b": keep-alive\n\n")
            else:
                self._wrote_lately = False

    async def _write(self, data: bytes, last: bool = False) -> None:
        self._wrote_lately = True
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})


class Endpoint:
    """An ASGI app that gives a handler the exchange, and tells the client whatever it raises."""

    def __init__(
        self, handle: Callable[[Exchange], Awaitable[None]], bodies: BodyBudget, timeout_s: float
    ) -> None:
        self._handle = handle
        self._bodies = bodies
        self._timeout_s = timeout_s + LAST_WRITE_S

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._bodies, self._timeout_s)
        try:
            await self._handle(exchange)
            return
        except RequestError as error:
            # A copy, since the original's traceback holds the whole request.
            failure = type(error)(error.message, error.param)
        except Exception as error:
            logger.exception("Request %s failed in the frontend", exchange.request_id)
            failure = internal_error(error)
        with suppress(TimeoutError):
            await asyncio.wait_for(exchange.fail(failure), LAST_WRITE_S)


@asynccontextmanager
async def _until_disconnect(receive: Receive, timeout_s: float) -> AsyncGenerator[None]:
    """Interrupts the block with ClientDisconnect or RequestTimeout."""
    deadline = asyncio.timeout(timeout_s)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not deadline.expired():
            deadline.reschedule(0)

    watcher = asyncio.create_task(watch())
    try:
        async with deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        if watcher.done():
            raise ClientDisconnect from None
        raise RequestTimeout("The request outlasted --request-timeout. Ask for less.") from None
    finally:
        watcher.cancel()


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
