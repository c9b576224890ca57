"""One client's connection: uvicorn's httptools protocol, with the bounds that it lacks.

Its h11 protocol has some of them, but takes twice as long to write a chunk.
"""

import asyncio
import resource
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from ..errors import HeadersTooLarge, InvalidValue, RequestError, ServerOverloaded
from ..telemetry.monitor import Monitor
from .exchange import error_response

MAX_HEAD_BYTES = 1 << 16  # of the request line and the headers, or of the trailers
MAX_PIPELINED = 128
MAX_CONNECTIONS = 1 << 15


class Connections:
    """What a server's connections share. Calling it makes one, so uvicorn takes it as a class."""

    def __init__(self, monitor: Monitor) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # The other descriptors are for fetches, files and child processes.
        self.limit = min(descriptors * 3 // 4, MAX_CONNECTIONS)
        self.idle: dict[Connection, None] = {}  # with no open request, the longest idle first
        self.monitor = monitor

    def __call__(self, **arguments: Any) -> "Connection":
        return Connection(self, **arguments)


class Connection(HttpToolsProtocol):
    """Is idle until a whole head has arrived, so the keep-alive timeout also ends a slow one."""

    def __init__(self, shared: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._shared = shared
        self._open: deque[RequestResponseCycle] = deque()  # not yet answered, oldest first
        self._head_bytes = 0
        self._in_body = False
        self._keep_alive = True  # as the current request asks
        self._discarding = False  # all further input

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        if len(self.connections) <= (limit := self._shared.limit):
            self._start_idling()
        elif longest_idle := next(iter(self._shared.idle), None):
            longest_idle._stop_idling()
            longest_idle.transport.close()
            self._start_idling()
        else:
            self._refuse(ServerOverloaded(f"{limit} connections are busy. Try again shortly."))

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon_requests()
        self._stop_idling()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Feeds the parser no more than a head may have, since it would buffer any amount."""
        rest = memoryview(data)
        while rest and not self._discarding:
            piece = rest[: MAX_HEAD_BYTES - self._head_bytes]
            self._head_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
                rest = rest[len(piece) :]
            except httptools.HttpParserUpgrade as offer:
                rest = memoryview(self._decline_upgrade() + rest[offer.args[0] :])
            except httptools.HttpParserError:
                self._refuse(InvalidValue("The request is not valid HTTP/1.1 without TLS."))
            if self._head_bytes == MAX_HEAD_BYTES:
                message = f"The URL and headers have over {MAX_HEAD_BYTES} bytes. Send less."
                self._refuse(HeadersTooLarge(message))

    def on_message_begin(self) -> None:
        if self._discarding:
            raise httptools.HttpParserError  # the only way to stop in the middle of a piece
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_body:  # else it is a trailer
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if self.parser.get_method() == b"CONNECT":
            raise httptools.HttpParserError  # llhttp takes it for an upgrade, with any headers
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._stop_idling()
        self._open.append(cycle := self.cycle)
        # A response that comes before the body's end must be the last, since the client may never
        # send the rest, and its next request would be taken for it.
        self._in_body, self._keep_alive, cycle.keep_alive = True, cycle.keep_alive, False
        cycle.transport = cast(asyncio.Transport, _ClosedBy(self._linger, self.transport))
        if self.scope["http_version"] == "1.0":
            _disable_chunking(cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._in_body:  # an upgrade offer, which is parsed again
            return
        super().on_message_complete()
        self._head_bytes, self._in_body = 0, False
        if len(self._open) < MAX_PIPELINED and not self.cycle.response_started:
            self.cycle.keep_alive, self.cycle.transport = self._keep_alive, self.transport
        self._discarding = not self.cycle.keep_alive

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._open.popleft()
        if not (self._open or self.transport.is_closing()):
            self._start_idling()

    def _decline_upgrade(self) -> bytes:
        """The head without its offer, for a new parser: after an offer, llhttp skips the body."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        self.parser = httptools.HttpRequestParser(self)
        headers = [header for header in self.headers if header[0] != b"upgrade"]
        return b"%s %s HTTP/%s\r\n" % (method, self.url, version) + _header_lines(headers)

    def _refuse(self, error: RequestError) -> None:
        if self._discarding:
            return
        self._shared.monitor.refused(None, error)
        # Unless the client would take it for the response to an earlier request, or part of one.
        if all(cycle.more_body and not cycle.response_started for cycle in self._open):
            response = error_response(error)
            headers = _header_lines([*response.raw_headers, (b"connection", b"close")])
            self.transport.write(STATUS_LINE[error.status] + headers + response.body)
        self._abandon_requests()
        self._linger()

    def _abandon_requests(self) -> None:
        """uvicorn would tell only the last of several pipelined requests."""
        self.pipeline.clear()
        for cycle in self._open:
            cycle.disconnected, cycle.waiting_for_100_continue = True, False
            cycle.message_event.set()

    def _linger(self) -> None:
        """Closing with input unread would reset the connection, and lose the response."""
        self._discarding = True
        if not self.transport.is_closing():
            if self.transport.can_write_eof():
                self.transport.write_eof()
            self.flow.resume_reading()
            self._start_idling()

    def _start_idling(self) -> None:
        self._stop_idling()
        self._shared.idle[self] = None
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def _stop_idling(self) -> None:
        self._shared.idle.pop(self, None)
        if self.timeout_keep_alive_task:
            self.timeout_keep_alive_task.cancel()


class _ClosedBy:
    """A transport with another `close`."""

    def __init__(self, close: Callable[[], None], transport: asyncio.Transport) -> None:
        self.close = close
        self._transport = transport

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def _disable_chunking(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0 has no chunks: a stream ends when its connection does."""
    send = cycle.send

    async def send_unframed(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.chunked_encoding, cycle.send = False, send_unframed


def _header_lines(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%s: %s\r\n" % header for header in headers) + b"\r\n"
