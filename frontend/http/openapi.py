"""Describes the routes in OpenAPI 3.1, from the types that check their requests."""

import inspect
from collections.abc import Sequence
from importlib.metadata import version

import msgspec
from starlette.routing import Route

from ..apis.openai.completions import CHAT_BATCH_PATH, CHAT_PATH, REQUESTS, TEXT_PATH, TOKENIZE_PATH
from ..apis.openai.requests import TokenizeRequest
from ..apis.openai.responses import Json
from ..outputs import Tokenization
from . import shapes
from .batch_routes import BatchQuery, BatchRequest
from .file_routes import FileQuery
from .middleware import PROBES

REFERENCE = "#/components/schemas/{name}"
SHAPES = {
    "Message": shapes.MESSAGE,
    "Error": shapes.ERROR,
    "ChatCompletion": shapes.CHAT_COMPLETION,
    "Completion": shapes.COMPLETION,
    "Model": shapes.MODEL,
    "File": shapes.FILE,
    "Batch": shapes.BATCH,
}
BODIES = {**REQUESTS, TOKENIZE_PATH: TokenizeRequest, "/v1/batches": BatchRequest}  # of a POST
QUERIES = {"/v1/files": FileQuery, "/v1/batches": BatchQuery}  # of a GET


def _named(name: str) -> Json:
    return {"$ref": REFERENCE.format(name=name)}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


EVENTS: Json = {"text/event-stream": {}}  # with `stream`
SUCCESSES = {
    ("post", CHAT_PATH): _json(_named("ChatCompletion")) | EVENTS,
    ("post", CHAT_BATCH_PATH): _json(_named("ChatCompletion")) | EVENTS,
    ("post", TEXT_PATH): _json(_named("Completion")) | EVENTS,
    ("post", TOKENIZE_PATH): _json(_named("Tokenization")),
    ("post", "/v1/files"): _json(_named("File")),
    ("get", "/v1/files"): _json(shapes.page_of(_named("File"))),
    ("get", "/v1/files/{file_id}"): _json(_named("File")),
    ("delete", "/v1/files/{file_id}"): _json(shapes.DELETED_FILE),
    ("get", "/v1/files/{file_id}/content"): {"application/octet-stream": {}},
    ("post", "/v1/batches"): _json(_named("Batch")),
    ("get", "/v1/batches"): _json(shapes.page_of(_named("Batch"))),
    ("get", "/v1/batches/{batch_id}"): _json(_named("Batch")),
    ("post", "/v1/batches/{batch_id}/cancel"): _json(_named("Batch")),
    ("get", "/v1/models"): _json(shapes.MODELS),
    ("get", "/v1/models/{name}"): _json(_named("Model")),
    ("get", "/metrics"): {"text/plain": {}},
    ("get", "/health"): _json(shapes.HEALTH),
    ("get", "/live"): _json(shapes.LIVE),
    ("get", "/openapi.json"): _json({"type": "object"}),
}


def describe(routes: Sequence[Route], needs_key: bool) -> Json:
    """A summary is the first line of a docstring: the body's, or else the handler's."""
    kinds = [*BODIES.values(), Tokenization]
    _, schemas = msgspec.json.schema_components(kinds, ref_template=REFERENCE)
    paths: dict[str, Json] = {}
    for route in routes:
        for method in map(str.lower, sorted((route.methods or {"GET"}) - {"HEAD"})):
            operation = paths.setdefault(route.path_format, {})[method] = _operation(route, method)
            if needs_key and route.path not in PROBES:
                operation["security"] = [{"key": []}]
    return {
        "openapi": "3.1.0",
        "info": {"title": "Vergence", "version": version("vergence")},
        "paths": paths,
        "components": {
            "schemas": schemas | SHAPES,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, method: str) -> Json:
    path = route.path_format
    body = BODIES.get(path) if method == "post" else None
    operation: Json = {
        "summary": (inspect.getdoc(body or route.endpoint) or "").partition("\n")[0],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": shapes.TEXT}
            for name in route.param_convertors
        ],
        "responses": {
            "200": {"description": "Success", "content": SUCCESSES[method, path]},
            "default": {"description": "The cause and the fix", "content": _json(_named("Error"))},
        },
    }
    if body:
        operation["requestBody"] = {"required": True, "content": _json(_named(body.__name__))}
    elif (method, path) == ("post", "/v1/files"):
        form = {"multipart/form-data": {"schema": shapes.UPLOAD}}
        operation["requestBody"] = {"required": True, "content": form}
    elif query := QUERIES.get(path):
        fields = msgspec.json.schema(query)["$defs"][query.__name__]["properties"]
        operation["parameters"] += [
            {"name": name, "in": "query", "schema": schema} for name, schema in fields.items()
        ]
    return operation
