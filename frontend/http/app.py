"""The routes."""

import time
from collections.abc import Sequence

from msgspec import UNSET
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..apis.openai.api import BODIES, TOKENIZE_PATH, OpenAIApi
from ..apis.openai.errors import Error, ErrorDetail
from ..apis.openai.resources import List, Model
from ..async_engine import AsyncEngine
from ..errors import RequestError
from ..playground.routes import playground_routes
from .body import BodyBudget
from .config import ServerConfig
from .endpoint import Endpoint
from .exchange import error_response, json_response
from .middleware import middleware_for
from .openapi import describe
from .probes import PROBES, probe_routes


def create_app(
    engine: AsyncEngine, config: ServerConfig, more_routes: Sequence[Route] = ()
) -> Starlette:
    api = OpenAIApi(engine, config.served_model_name)
    bodies, created = BodyBudget(), int(time.time())

    def card(name: str) -> Model:
        context = engine.limits.max_model_len if engine.started else UNSET
        return Model(name, created, "vergence", context)

    async def models(_: Request) -> Response:
        """List the names that the model answers to."""
        return json_response(List([card(name) for name in api.model_names]))

    async def model(request: Request) -> Response:
        """Describe the model."""
        return json_response(card(api.served_name(request.path_params["name"])))

    async def openapi(_: Request) -> Response:
        """This description."""
        return json_response(describe(routes, needs_key=bool(config.api_key)))

    routes = [
        *(
            Route(path, Endpoint(path, engine, api, bodies), methods=["POST"])
            for path in [*BODIES, TOKENIZE_PATH]
        ),
        *more_routes,
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        *probe_routes(engine),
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
    body = Error(ErrorDetail(message, RequestError.type, param=None, code=None))
    response = json_response(body, error.status_code)
    response.headers.update(error.headers or {})
    return response
