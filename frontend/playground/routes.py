"""Serves the page and its files. They hold no secret, so they need no key."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

STATIC = Path(__file__).with_name("static")
# Not `mimetypes`: some hosts map .js to text/plain, and browsers refuse such a module.
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
CONTENT_SECURITY_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
]
HEADERS = {
    "content-security-policy": "; ".join(CONTENT_SECURITY_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # so that an upgrade never mixes old and new modules
}


def playground_routes() -> list[Route]:
    """One route for each file, so that no request ever names a path on disk."""
    return [_route(file) for file in sorted(STATIC.iterdir()) if file.suffix in MEDIA_TYPES]


def _route(file: Path) -> Route:
    content = file.read_bytes()

    async def send(_: Request) -> Response:
        return Response(content, headers=HEADERS, media_type=MEDIA_TYPES[file.suffix])

    path = "/" if file.name == "index.html" else f"/static/{file.name}"
    return Route(path, send)
