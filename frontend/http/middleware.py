"""What every request passes through: its id, the origin check and the key check."""

import hmac
import re
import uuid
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..apis.routes import MESSAGES_PATH
from ..errors import InvalidApiKey
from ..telemetry.monitor import Monitor
from .config import ServerConfig
from .exchange import REPLICA, error_response

REQUEST_ID = "x-request-id"
USABLE_ID = re.compile(r"[!-~]{1,200}")  # safe to echo and to log


def middleware_for(config: ServerConfig, keyless: set[str], monitor: Monitor) -> list[Middleware]:
    """Outermost first. A browser's preflight carries no key, so CORS comes before that check."""
    layers = [Middleware(TagWithId)]
    if config.allowed_origins:
        layers.append(
            Middleware(
                CORSMiddleware,
                allow_origins=[origin.removesuffix("/") for origin in config.allowed_origins],
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                expose_headers=[REQUEST_ID, REPLICA, "retry-after", "x-should-retry"],
            )
        )
    if config.api_key:
        layers.append(Middleware(RequireKey, config.api_key, keyless, monitor))
    return layers


class StripRootPath:
    """A proxy may pass its prefix on or remove it, so a path is taken either way."""

    def __init__(self, app: ASGIApp, root: str, is_route: Callable[[str], object]) -> None:
        self._app = app
        self._root = root
        self._is_route = is_route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, path = self._app, scope.get("path", "")
        if f"{path}/".startswith(f"{self._root}/") and not self._is_route(path):
            scope = {**scope, "path": path.removeprefix(self._root)}
            if not scope["path"]:  # the playground's links are relative
                app = RedirectResponse(f"{self._root}/")
        await app(scope, receive, send)


class TagWithId:
    """Echoes the client's request id, or makes one. Handlers find it in `scope["request_id"]`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(REQUEST_ID, "")
        request_id = given if USABLE_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}"
        added = [(REQUEST_ID.encode(), request_id.encode())]
        if scope.get("path", "").startswith(MESSAGES_PATH):  # where Anthropic's SDK looks
            added.append((b"request-id", request_id.encode()))

        def send_tagged(message: Message) -> Awaitable[None]:  # saves a coroutine for each chunk
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *added]}
            return send(message)

        await self._app({**scope, "request_id": request_id}, receive, send_tagged)


class RequireKey:
    """Guards every path but the `keyless` ones."""

    def __init__(self, app: ASGIApp, keys: list[str], keyless: set[str], monitor: Monitor) -> None:
        self._app = app
        self._keyless = keyless
        self._monitor = monitor
        self._keys = [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self._keyless or self._accepts(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        error = InvalidApiKey(
            "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
        )
        self._monitor.refused(scope["request_id"], error)
        await error_response(error, scope["path"])(scope, receive, send)

    def _accepts(self, headers: Headers) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        sent = [bearer * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
        keys = [key.encode("latin-1").strip() for key in sent]
        return sum(hmac.compare_digest(key, known) for key in keys for known in self._keys) > 0
