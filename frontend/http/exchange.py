"""One HTTP request and its response, whole or as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable
from contextlib import asynccontextmanager

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..apis.json_lines import encode_line
from ..apis.routes import error_shape
from ..apis.writer import Event, StreamWriter
from ..errors import (
    BodyTimeout,
    EngineCrashed,
    EngineUnavailable,
    RequestError,
    RequestTimeout,
    ServerOverloaded,
)

KEEP_ALIVE_S = 2.0
REPLICA = "x-vergence-replica"
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: RequestError, path: str = "") -> Response:
    response = json_response(error_shape(path)(error), error.status)
    if isinstance(error, ServerOverloaded | EngineUnavailable):
        response.headers["retry-after"] = "1"
    elif isinstance(error, EngineCrashed | RequestTimeout) and not isinstance(error, BodyTimeout):
        response.headers["x-should-retry"] = "false"  # OpenAI's clients would send it twice more
    return response


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request = Request(scope, receive)
        self.request_id: str | None = scope.get("request_id")
        self._asgi = (scope, receive, send)
        self._send = send
        self._writer: StreamWriter | None = None  # once it streams
        self._wrote_lately = False

    @asynccontextmanager
    async def until_disconnect(self, timeout_s: float) -> AsyncGenerator[None]:
        """Interrupts the block with ClientDisconnect or RequestTimeout. Read the body first."""
        deadline = asyncio.timeout(timeout_s)
        watcher = asyncio.create_task(self._expire_on_disconnect(deadline))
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

    async def respond(self, content: object, replica: int | None = None) -> None:
        response = json_response(content)
        response.raw_headers += _naming(replica)
        await response(*self._asgi)

    async def stream(
        self, events: AsyncIterable[Event], writer: StreamWriter, replica: int | None = None
    ) -> None:
        """Sends a comment line in any pause, so that no proxy or client times out."""
        self._writer = writer
        headers = STREAM_HEADERS + _naming(replica)
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            async for event in events:
                await self._write(_encode(event))
        finally:
            keeping_alive.cancel()
        end = writer.END_OF_STREAM
        await self._write(b"data: %s\n\n" % end if end else b"", last=True)

    async def fail(self, error: RequestError) -> None:
        if self._writer:
            await self._write(b"".join(map(_encode, self._writer.failure(error))), last=True)
        else:
            await error_response(error, self.request.scope["path"])(*self._asgi)

    async def _expire_on_disconnect(self, deadline: asyncio.Timeout) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        if not deadline.expired():
            deadline.reschedule(0)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_S / 2)
            if not self._wrote_lately:
                await self._write(b": keep-alive\n\n")
            else:
                self._wrote_lately = False

    def _write(self, data: bytes, last: bool = False) -> Awaitable[None]:
        self._wrote_lately = True
        return self._send({"type": "http.response.body", "body": data, "more_body": not last})


def _naming(replica: int | None) -> list[tuple[bytes, bytes]]:
    return [] if replica is None else [(REPLICA.encode(), b"%d" % replica)]


def _encode(event: Event) -> bytes:
    if isinstance(event, dict):
        return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), encode_line(event))
    return b"data: %s\n\n" % encode_line(event)
