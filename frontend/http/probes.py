"""The routes that say how the server is, and what it runs. The probes need no API key."""

from importlib.metadata import version
from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..async_engine import AsyncEngine
from ..errors import EngineUnavailable
from .exchange import error_response, json_response

PROBES = ("/health", "/live")


class Live(Struct):
    status: Literal["ok"]


class Health(Live):
    open_requests: int
    used_kv_blocks: int
    restarts: int
    ready_replicas: int


class Version(Struct):
    version: str
    model: str
    model_commit: str | None  # of a hub model, once it has loaded


def probe_routes(engine: AsyncEngine) -> list[Route]:
    async def health(_: Request) -> Response:
        """200 when ready to serve; 503 while loading, restarting or draining."""
        if problem := engine.problem:
            return error_response(EngineUnavailable(problem))  # an answer, so not logged
        counts = engine.open_requests, engine.stats.used_blocks, engine.restarts
        return json_response(Health("ok", *counts, engine.ready_replicas))

    async def live(_: Request) -> Response:
        """200 whenever the server runs."""
        return json_response(Live("ok"))

    async def versions(_: Request) -> Response:
        """The engine's version, and the model's commit."""
        commit = engine.checkpoint.commit if engine.started else None
        return json_response(Version(version("vergence"), engine.config.model, commit))

    return [Route("/health", health), Route("/live", live), Route("/version", versions)]
