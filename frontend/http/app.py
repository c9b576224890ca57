"""The routes."""

import time
from collections.abc import Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..apis.openai.completions import REQUESTS, TOKENIZE_PATH, Completions
from ..apis.openai.responses import Json
from ..async_engine import AsyncEngine
from ..errors import EngineUnavailable, RequestError
from ..playground.routes import playground_routes
from .body import BodyBudget
from .config import ServerConfig
from .exchange import Endpoint, error_response, json_response
from .middleware import PROBES, middleware_for
from .openapi import describe


def create_app(
    engine: AsyncEngine, config: ServerConfig, more_routes: Sequence[Route] = ()
) -> Starlette:
    completions = Completions(engine, config.served_model_name)
    names = completions.model_names
    bodies, timeout_s, created = BodyBudget(), engine.config.request_timeout, int(time.time())

    def card(name: str) -> Json:
        context = {"max_model_len": engine.limits.max_model_len} if engine.started else {}
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "vergence",
            **context,
        }

    async def models(_: Request) -> Response:
        """List the names that the model answers to."""
        return json_response({"object": "list", "data": [card(name) for name in names]})

    async def model(request: Request) -> Response:
        """Describe the model."""
        return json_response(card(completions.served_name(request.path_params["name"])))

    async def health(_: Request) -> Response:
        """200 when ready to serve; 503 while loading, restarting or draining."""
        if problem := engine.problem:
            raise EngineUnavailable(problem)
        return json_response(
            {
                "status": "ok",
                "open_requests": engine.open_requests,
                "used_kv_blocks": engine.stats.used_blocks,
                "restarts": engine.restarts,
            }
        )

    async def live(_: Request) -> Response:
        """200 whenever the server runs."""
        return json_response({"status": "ok"})

    async def openapi(_: Request) -> Response:
        """This description."""
        return json_response(describe(routes, needs_key=bool(config.api_key)))

    handlers = {path: partial(completions.serve, path) for path in REQUESTS}
    routes = [
        *(
            Route(path, Endpoint(handle, bodies, timeout_s), methods=["POST"])
            for path, handle in {**handlers, TOKENIZE_PATH: completions.tokenize}.items()
        ),
        *more_routes,
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/live", live),
        Route("/openapi.json", openapi),
    ]
    playground = playground_routes()
    return Starlette(
        routes=routes + playground,
        middleware=middleware_for(config, keyless={*PROBES, *(page.path for page in playground)}),
        exception_handlers={RequestError: _refused, HTTPException: _no_such_route},
    )


async def _refused(_: Request, error: Exception) -> Response:
    assert isinstance(error, RequestError)
    return error_response(error)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']}. The API is under /v1."
    content = {"message": message, "type": RequestError.type, "param": None, "code": None}
    response = json_response({"error": content}, error.status_code)
    response.headers.update(error.headers or {})
    return response
