"""The routes of /v1/files."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from ..apis.openai.resources import Batch, DeletedFile, File, Page, UploadPurpose
from ..batches.jobs import Jobs
from ..batches.records import StoredFile
from ..batches.store import UPLOAD_SUFFIX, new_id
from ..errors import InvalidValue
from ..params.validation import convert
from .exchange import json_response
from .transfer import Transfer, TransferPool
from .upload import Upload

Query = TypeVar("Query", bound=Struct)

MAX_UPLOADS = 16
STALLED_DOWNLOAD_S = 60.0
CLIENT_LEFT_STATUS = 499


class Lifetime(Struct):
    seconds: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    anchor: Literal["created_at"] = "created_at"


class UploadForm(Struct):
    purpose: UploadPurpose
    expires_after: Lifetime | None = None


class FileQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class FileRoutes:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._uploads = TransferPool(MAX_UPLOADS, f"{MAX_UPLOADS} uploads are under way.")
        self.routes = [
            Route("/v1/files", self.upload_file, methods=["POST"]),
            Route("/v1/files", self.list_files),
            Route("/v1/files/{file_id}", self.retrieve_file),
            Route("/v1/files/{file_id}", self.delete_file, methods=["DELETE"]),
            Route("/v1/files/{file_id}/content", self.download_file),
        ]

    async def upload_file(self, request: Request) -> Response:
        """Upload a batch file, or a PDF or an image for a part's file_id."""
        body = Transfer(request)
        await self._uploads.take(body, 1, total=1)
        try:
            file = await self._receive(request.headers.get("content-type", ""), body)
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT_STATUS)
        finally:
            self._uploads.release(body)
        return json_response(_describe(file))

    async def list_files(self, request: Request) -> Response:
        """List files, newest first."""
        query = read_query(request, FileQuery)
        files = await self._jobs.use(
            lambda store: store.page(
                StoredFile, query.limit + 1, query.after, query.order == "asc", query.purpose
            )
        )
        return page_response([_describe(file) for file in files], query.limit)

    async def retrieve_file(self, request: Request) -> Response:
        """Describe a file."""
        file_id = request.path_params["file_id"]
        file = await self._jobs.use(lambda store: store.get(StoredFile, file_id))
        return json_response(_describe(file))

    async def download_file(self, request: Request) -> Response:
        """Download a file's content."""
        file_id = request.path_params["file_id"]
        file, path = await self._jobs.use(lambda store: store.locate(file_id))
        return _Download(path, media_type="application/octet-stream", filename=file.filename)

    async def delete_file(self, request: Request) -> Response:
        """Delete a file that no unfinished batch reads."""
        file_id = request.path_params["file_id"]
        await self._jobs.use(lambda store: store.delete_file(file_id))
        return json_response(DeletedFile(file_id, deleted=True))

    async def _receive(self, content_type: str, body: Transfer) -> StoredFile:
        file_id = new_id("file-")
        upload = Upload(await self._jobs.use(lambda s: s.contents / (file_id + UPLOAD_SUFFIX)))
        try:
            await upload.receive(content_type, body)
            form, now = _read_form(upload.fields), int(time.time())
            expires_at = form.expires_after and now + form.expires_after.seconds
            file = StoredFile(file_id, upload.filename, form.purpose, upload.size, now, expires_at)
            await self._jobs.use(lambda store: store.add_upload(file, upload.path))
            return file
        finally:
            await upload.discard()


class _Download(FileResponse):
    """Closes the connection if its client stops reading."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            await asyncio.wait_for(send(message), STALLED_DOWNLOAD_S)

        with suppress(TimeoutError):
            await super().__call__(scope, receive, send_in_time)


def read_query(request: Request, kind: type[Query]) -> Query:
    return convert({name: _typed(name, text) for name, text in request.query_params.items()}, kind)


def page_response(items: Sequence[File] | Sequence[Batch], limit: int) -> Response:
    """`items` has one more than `limit` if there is another page."""
    page = list(items[:limit])
    first_id, last_id = (page[0].id, page[-1].id) if page else (None, None)
    return json_response(Page(page, first_id, last_id, has_more=len(items) > limit))


def _read_form(fields: dict[str, bytes]) -> UploadForm:
    texts = {name: value.decode(errors="replace") for name, value in fields.items()}
    if (purpose := texts.get("purpose")) not in get_args(UploadPurpose):
        raise InvalidValue(
            "Set purpose to batch for a batch file, or to user_data for a PDF or an image.",
            "purpose",
        )
    lifetime = {
        key: _typed(key, text)
        for key in Lifetime.__struct_fields__
        if (text := texts.get(f"expires_after[{key}]"))
    }
    return convert({"purpose": purpose, "expires_after": lifetime or None}, UploadForm)


def _typed(name: str, text: str) -> str | int:
    """Numbers in queries and forms arrive as text."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(text, int, strict=False) if name in ("limit", "seconds") else text
    return text


def _describe(file: StoredFile) -> File:
    return File(**msgspec.structs.asdict(file), status="processed")
