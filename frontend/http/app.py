"""The routes."""

import time
from collections.abc import Sequence
from functools import partial

from msgspec import UNSET
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...engine.sizing.memory import GIB
from ..apis.api import Api
from ..apis.openai.resources import List, Model
from ..apis.responses.schema import DeletedResponse
from ..apis.routes import RESPONSES_PATH, ROUTES
from ..async_engine import AsyncEngine
from ..errors import MethodNotAllowed, RequestError, UnknownUrl
from ..playground.routes import playground_routes
from .body import BodyBudget
from .config import ServerConfig
from .endpoint import Endpoint
from .exchange import error_response, json_response
from .middleware import StripRootPath, middleware_for
from .openapi import describe
from .probes import PROBES, probe_routes


def create_app(
    engine: AsyncEngine, config: ServerConfig, more_routes: Sequence[Route] = ()
) -> Starlette:
    api = Api(engine, config.served_model_name, int(config.response_store_gb * GIB))
    bodies, created, root = BodyBudget(), int(time.time()), config.root_path.removesuffix("/")

    def card(name: str) -> Model:
        context = engine.limits.max_model_len if engine.started else UNSET
        parent = UNSET if name in api.model_names else api.model_names[0]
        return Model(name, created, "vergence", context, parent)

    async def models(_: Request) -> Response:
        """List the names that the model answers to, and its adapters."""
        return json_response(List([card(name) for name in api.served_names]))

    async def model(request: Request) -> Response:
        """Describe the model."""
        return json_response(card(api.served_name(request.path_params["name"])))

    async def stored_response(request: Request) -> Response:
        """Give a response that is still stored."""
        return json_response(api.responses.response(request.path_params["response_id"]))

    async def delete_response(request: Request) -> Response:
        """Forget a response, and so any conversation that goes through it."""
        response_id = api.responses.response(request.path_params["response_id"]).id
        api.responses.discard(response_id)
        return json_response(DeletedResponse(response_id))

    async def openapi(_: Request) -> Response:
        """This description."""
        servers = {"servers": [{"url": root}]} if root else {}
        return json_response(describe(routes, needs_key=bool(config.api_key)) | servers)

    async def refused(request: Request, error: Exception) -> Response:
        assert isinstance(error, RequestError)
        engine.monitor.refused(request.scope["request_id"], error)
        return error_response(error, request.scope["path"])

    async def no_such_route(request: Request, _: Exception) -> Response:
        method, path = request.method, request.scope["path"]
        if not (allowed := _methods_of(path, routes + playground)):
            return await refused(request, _unknown_url(method, path, routes))
        message = f"{path} does not take {method}. Use {' or '.join(allowed)}."
        response = await refused(request, MethodNotAllowed(message))
        response.headers["allow"] = ", ".join(allowed)
        return response

    routes = [
        *(Route(path, Endpoint(path, engine, api, bodies), methods=["POST"]) for path in ROUTES),
        Route(f"{RESPONSES_PATH}/{{response_id}}", stored_response),
        Route(f"{RESPONSES_PATH}/{{response_id}}", delete_response, methods=["DELETE"]),
        *more_routes,
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        *probe_routes(engine),
        Route("/openapi.json", openapi),
    ]
    playground = playground_routes()
    keyless = {*PROBES, *(page.path for page in playground)}
    layers = middleware_for(config, keyless, engine.monitor)
    if root:
        layers.insert(0, Middleware(StripRootPath, root, partial(_methods_of, routes=routes)))
    return Starlette(
        routes=routes + playground,
        middleware=layers,
        exception_handlers={RequestError: refused, 404: no_such_route, 405: no_such_route},
    )


def _methods_of(path: str, routes: Sequence[Route]) -> list[str]:
    matching = [route for route in routes if route.path_regex.match(path)]
    return sorted({method for route in matching for method in route.methods or ()})


def _unknown_url(method: str, path: str, routes: Sequence[Route]) -> UnknownUrl:
    fix = "GET /openapi.json lists those that there are."
    for meant in (f"/v1{path}", path.removeprefix("/v1")):  # a base URL without /v1, or with it
        if _methods_of(meant, routes):
            fix = f"Use {meant}."
    return UnknownUrl(f"This server has no route {method} {path}. {fix}")
