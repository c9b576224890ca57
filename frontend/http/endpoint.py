"""The ASGI app of the routes that use the engine: read the body, parse it, submit it, respond."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..apis.api import Api
from ..apis.routes import COUNTING, DETOKENIZE_PATH
from ..apis.writer import StreamWriter
from ..async_engine import AsyncEngine
from ..errors import RequestError, internal_error
from ..telemetry.trace import RequestTrace
from .body import BodyBudget, BodyReader
from .exchange import Exchange

LAST_WRITE_S = 10.0  # beyond the request's own timeout, for a client that has stopped reading

logger = logging.getLogger("vergence")


class Endpoint:
    """A client that leaves cancels its request. One that stays always gets a response."""

    def __init__(self, path: str, engine: AsyncEngine, api: Api, bodies: BodyBudget) -> None:
        self._path = path
        self._engine = engine
        self._api = api
        self._bodies = bodies
        self._timeout_s = engine.config.request_timeout + LAST_WRITE_S

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            await self._serve(exchange)
            return
        except RequestError as error:
            failure = error.detached()
        except Exception as error:
            logger.exception("Request %s failed in the frontend", exchange.request_id)
            failure = internal_error(error)
        with suppress(TimeoutError):
            await asyncio.wait_for(exchange.fail(failure), LAST_WRITE_S)

    async def _serve(self, exchange: Exchange) -> None:
        with (
            self._engine.monitor.serving(exchange.request_id) as trace,
            suppress(ClientDisconnect),
            self._bodies.reader(exchange.request) as reader,
        ):
            with trace.during("fetch"):
                body = await reader.json_object()
            async with exchange.until_disconnect(self._timeout_s):
                if self._path in COUNTING:
                    await exchange.respond(await self._api.count(self._path, body, trace))
                elif self._path == DETOKENIZE_PATH:
                    await exchange.respond(await self._api.detokenize(body))
                else:
                    await self._generate(exchange, body, reader, trace)

    async def _generate(
        self, exchange: Exchange, body: dict[str, Any], reader: BodyReader, trace: RequestTrace
    ) -> None:
        request, writer = self._api.parse(self._path, body, trace)
        async with self._engine.processor.submit(request) as generations:
            # The inputs are tokens by now. Tools and other settings are held to the end.
            reader.release(keep=len(msgspec.json.encode([request.params, request.options])))
            body.clear()
            del request
            if isinstance(writer, StreamWriter) and writer.streams:
                await exchange.stream(writer.chunks(generations), writer, trace.replica)
            else:
                await exchange.respond(await writer.whole(generations), trace.replica)
