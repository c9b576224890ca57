"""Describes the routes in OpenAPI 3.1, from the types of their requests and responses."""

import inspect
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, get_args

import msgspec
from starlette.routing import Route

from ..apis.anthropic.schema import InputBlock, MessagesError, Turn
from ..apis.openai.errors import Error
from ..apis.openai.message_schema import Message
from ..apis.openai.resources import Batch, DeletedFile, File, List, Model, Page, UploadPurpose
from ..apis.responses.schema import DeletedResponse, InputItem, Response
from ..apis.routes import GENERATING, MESSAGES_PATH, ROUTES
from ..params.options import ChatFields
from .batch_routes import BatchQuery, BatchRequest
from .file_routes import FileQuery
from .probes import PROBES, Health, Live, Version

Json = dict[str, Any]

REFERENCE = "#/components/schemas/{name}"
ENGINE_BODIES = {path: route.body for path, route in ROUTES.items()}
BODIES = {**ENGINE_BODIES, "/v1/batches": BatchRequest}  # of a POST
QUERIES = {"/v1/files": FileQuery, "/v1/batches": BatchQuery}  # of a GET
# The type of a JSON response, or else a media type.
RESPONSES: dict[tuple[str, str], Any] = {
    **{("post", path): route.reply for path, route in ROUTES.items()},
    ("get", "/v1/responses/{response_id}"): Response,
    ("delete", "/v1/responses/{response_id}"): DeletedResponse,
    ("post", "/v1/files"): File,
    ("get", "/v1/files"): Page[File],
    ("get", "/v1/files/{file_id}"): File,
    ("delete", "/v1/files/{file_id}"): DeletedFile,
    ("get", "/v1/files/{file_id}/content"): "application/octet-stream",
    ("post", "/v1/batches"): Batch,
    ("get", "/v1/batches"): Page[Batch],
    ("get", "/v1/batches/{batch_id}"): Batch,
    ("post", "/v1/batches/{batch_id}/cancel"): Batch,
    ("get", "/v1/models"): List[Model],
    ("get", "/v1/models/{name}"): Model,
    ("get", "/metrics"): "text/plain",
    ("get", "/health"): Health,
    ("get", "/live"): Live,
    ("get", "/version"): Version,
    ("get", "/openapi.json"): dict,
}
UPLOAD_FORM = {
    "type": "object",
    "required": ["purpose", "file"],
    "properties": {
        "purpose": {"enum": list(get_args(UploadPurpose))},
        "file": {"type": "string", "format": "binary"},
        "expires_after[seconds]": {"type": "integer"},
        "expires_after[anchor]": {"enum": ["created_at"]},
    },
}


def describe(routes: Sequence[Route], needs_key: bool) -> Json:
    responses = [kind for kind in RESPONSES.values() if not isinstance(kind, str)]
    kinds = [*BODIES.values(), *responses, Error, MessagesError, ChatFields]
    kinds += [Message, InputItem, Turn, InputBlock]  # the bodies refer to these by name
    references, components = msgspec.json.schema_components(kinds, ref_template=REFERENCE)
    options = components.pop(ChatFields.__name__)["properties"]
    for body in ENGINE_BODIES.values():
        components[body.__name__]["properties"] |= {name: options[name] for name in body.OPTIONS}

    schemas = dict(zip(kinds, references, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        for method in map(str.lower, sorted((route.methods or {"GET"}) - {"HEAD"})):
            operation = _operation(route, method, schemas)
            if needs_key and route.path not in PROBES:
                operation["security"] = [{"key": []}]
            paths.setdefault(route.path_format, {})[method] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Vergence", "version": version("vergence")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, method: str, schemas: dict[Any, Json]) -> Json:
    """Its summary is the first line of a docstring: the body's, or else the handler's."""

    def content(kind: Any) -> Json:
        if isinstance(kind, str):
            return {kind: {}}
        return {"application/json": {"schema": schemas[kind]}}

    path = route.path_format
    body = BODIES.get(path) if method == "post" else None
    events = content("text/event-stream") if path in GENERATING else {}
    about = (
        (path in ROUTES and ROUTES[path].summary) or inspect.getdoc(body or route.endpoint) or ""
    )
    error = MessagesError if path.startswith(MESSAGES_PATH) else Error
    operation: Json = {
        "summary": about.partition("\n")[0],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": {
            "200": {"description": "Success", "content": content(RESPONSES[method, path]) | events},
            "default": {"description": "The cause and the fix", "content": content(error)},
        },
    }
    if body:
        operation["requestBody"] = {"required": True, "content": content(body)}
    elif (method, path) == ("post", "/v1/files"):
        form = {"multipart/form-data": {"schema": UPLOAD_FORM}}
        operation["requestBody"] = {"required": True, "content": form}
    elif query := QUERIES.get(path):
        fields = msgspec.json.schema(query)["$defs"][query.__name__]["properties"]
        operation["parameters"] += [
            {"name": name, "in": "query", "schema": schema} for name, schema in fields.items()
        ]
    return operation
