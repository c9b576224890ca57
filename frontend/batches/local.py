"""Answers the user's own batch file, whose images may be local paths."""

import os
from pathlib import Path
from typing import Any

from ..apis.api import Api
from ..async_engine import AsyncEngine
from ..errors import InvalidValue
from .answerer import Answerer
from .lines import Request, as_list

MAX_PATH_LENGTH = 4096


class LocalAnswerer(Answerer):
    def __init__(self, engine: AsyncEngine, api: Api, checkpoint: str, folder: Path) -> None:
        super().__init__(engine, api, checkpoint, background=False)
        self._folder = folder.absolute()

    async def _ask(self, request: Request, request_id: str) -> dict[str, Any]:
        _resolve_paths(request, self._folder)
        return await super()._ask(request, request_id)


def _resolve_paths(request: Request, folder: Path) -> None:
    """Resolves relative paths against the batch file's folder, if they exist there."""
    images = as_list(request.body.get("images"))
    images[:] = [_resolved(image, folder) for image in images]
    for part in request.media_parts():
        for name in part.keys() - {"type"}:
            if not isinstance(part[name], dict):
                part[name] = _resolved(part[name], folder)
            elif "url" in part[name]:
                part[name]["url"] = _resolved(part[name]["url"], folder)


def _resolved(source: Any, folder: Path) -> Any:
    if not isinstance(source, str) or len(source) > MAX_PATH_LENGTH:
        return source
    # Unlike Path.is_file, this is merely false for a text that is too long to be a name.
    is_file = os.path.isfile
    if not is_file(beside := folder / source):
        return source
    if is_file(source) and not beside.samefile(source):
        raise InvalidValue(
            f"{source!r} could be {beside} or {Path(source).absolute()}. "
            "Give the whole path, or run from the batch file's folder."
        )
    return str(beside)
