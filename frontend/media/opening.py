"""The first step of loading media: gets each file, and reads its header or its list of pages."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from blake3 import blake3

from ...engine.config import EngineConfig
from ...engine.protocol import Shared
from ..errors import RequestError, TooManyImages, UnsupportedParameter
from ..families import Layout, Preprocessor, Size, VideoHeader
from ..telemetry.trace import RequestTrace
from ..threads import Threads
from . import limits, sources
from .budget import DownloadAllowance, FetchBudget
from .cache import SharedCache
from .document_file import DocumentFile
from .limits import Kind
from .messages import Header, Job, LaidOut, LayOut, Pages, ReadHeader, ReadPages, Reply, packed
from .pages import ALL_PAGES, Page, PageRanges, chosen_pages, is_document, is_pdf
from .sources import ImageSource, StoredFile

if TYPE_CHECKING:
    from .fetch import Fetcher

FileLocator = Callable[[str], Awaitable[Path]]

HEADER_BYTES = 256
FEWER_PAGES = (
    'Choose some with "pages": "1-3", or run vergence batch on the file, which makes a request '
    "for each page."
)


@dataclass(frozen=True, eq=False)
class MediaRequest:
    source: ImageSource | StoredFile
    preprocessor: Preprocessor
    param: str  # its place in the request
    kind: Kind = "image"
    salt: bytes = b""  # a part of every cache key
    pages: PageRanges = ALL_PAGES


@dataclass(frozen=True, eq=False)
class OpenMedia:
    """An image, a video, or one page of a document."""

    request: MediaRequest
    file: np.ndarray | DocumentFile
    file_digest: bytes
    header: Size | VideoHeader
    layout: Layout
    page: Page | None = None

    @property
    def key(self) -> tuple[bytes, Page | None, Kind, Preprocessor]:
        return self.file_digest, self.page, self.request.kind, self.request.preprocessor


@dataclass(frozen=True)
class OpenContext:
    """What the files of one prompt share while they are opened."""

    trusted: bool
    trace: RequestTrace
    holder: object  # in the fetch budget
    reads: asyncio.Semaphore


@dataclass(frozen=True)
class MediaOpener:
    config: EngineConfig
    allowed_folder: Path | None
    fetcher: "Fetcher"
    fetched: FetchBudget
    wait_s: float
    threads: Threads
    locate: FileLocator
    run: Callable[[Job], Coroutine[Any, Any, Reply]]
    headers: SharedCache[Reply]
    layouts: SharedCache[Reply]

    async def open(
        self, requests: list[MediaRequest], context: OpenContext
    ) -> list[list[OpenMedia]]:
        """The images or pages for each of these requests, which all name one file."""
        first = requests[0]
        source, file = first.source, None
        with errors_naming(first.param):
            if isinstance(source, str) and sources.scheme_of(source) in ("http", "https"):
                file = await self._download(source, first.kind, context)
            async with context.reads:
                file = await self._read(first, context) if file is None else file
                identity = file if isinstance(file, bytes) else file.path + b"\0" + file.version
                digest = (
                    first.salt + (await self.threads.scan(len(identity), blake3, identity)).digest()
                )
        if isinstance(file, bytes):
            file = _as_array_or_document(file, first.kind)
        async with context.reads:
            return [await self._inspect(request, file, digest) for request in requests]

    async def _download(self, url: str, kind: Kind, context: OpenContext) -> bytes:
        timeout_s = limits.FETCH_TIMEOUT_S / 2  # a host may drop a connection that is not read
        allowance = DownloadAllowance(self.fetched, context.holder, timeout_s)
        with context.trace.during("fetch"):
            return await self.fetcher.fetch(url, allowance, kind)

    async def _read(self, request: MediaRequest, context: OpenContext) -> bytes | DocumentFile:
        source, run = request.source, self.threads.run
        if isinstance(source, str) and source.startswith("data:image/") and "%" not in source:
            return await self.threads.scan(len(source), sources.read_inline, source, request.kind)
        if isinstance(source, StoredFile):
            path = await self.locate(source.id)
        elif not (
            path := await run(sources.local_path, source, context.trusted, self.allowed_folder)
        ):
            return await run(sources.read_inline, source, request.kind)
        with context.trace.during("fetch"):
            if request.kind == "image" and (document := await run(sources.local_document, path)):
                return document
            sources.check_length(size := await run(sources.file_size, path), request.kind)
            await self.fetched.take(context.holder, size, self.wait_s)
            return await run(sources.read_file, path, size)

    async def _inspect(
        self, request: MediaRequest, file: np.ndarray | DocumentFile, digest: bytes
    ) -> list[OpenMedia]:
        layout_of = partial(self._layout_of, request.preprocessor)
        with errors_naming(request.param):
            if isinstance(file, DocumentFile):
                pages = await self._read_pages(file, digest, request.pages)
                return [
                    OpenMedia(request, file, digest, p.size, await layout_of(p.size), p)
                    for p in pages
                ]
            read = partial(self.run, ReadHeader(file, request.kind))
            reply = await self.headers.get((digest, request.kind), HEADER_BYTES, read)
            assert isinstance(reply, Header)
            chosen_pages(request.pages, total=1)
            return [OpenMedia(request, file, digest, reply.header, await layout_of(reply.header))]

    async def _layout_of(self, preprocessor: Preprocessor, header: Size | VideoHeader) -> Layout:
        if isinstance(header, VideoHeader) or not preprocessor.imports_torch:
            return preprocessor.layout_of(header)
        lay_out = partial(self.run, LayOut(header, *packed(preprocessor)))
        reply = await self.layouts.get((preprocessor, header), 1, lay_out)
        assert isinstance(reply, LaidOut)
        return reply.layout

    async def _read_pages(
        self, file: DocumentFile, digest: bytes, ranges: PageRanges
    ) -> list[Page]:
        most = self.config.media_limit("image")
        read = partial(self.run, ReadPages(file, self.config.pdf_dpi, ranges, most))
        reply = await self.headers.get((digest, ranges), HEADER_BYTES * (most + len(ranges)), read)
        assert isinstance(reply, Pages)
        if reply.count > most:
            raise TooManyImages(
                f"The request takes {reply.count} pages of the file, and --limit-mm-per-prompt "
                f"allows {most} images. {FEWER_PAGES}"
            )
        return reply.pages


async def no_stored_files(file_id: str) -> Path:
    raise UnsupportedParameter(
        "A file_id works only over HTTP, with /v1/files. Send the file itself."
    )


def _as_array_or_document(data: bytes, kind: Kind) -> np.ndarray | DocumentFile:
    array = np.frombuffer(data, np.uint8)
    return (
        DocumentFile(is_pdf(data), Shared(array))
        if kind == "image" and is_document(data)
        else array
    )


@contextmanager
def errors_naming(param: str) -> Generator[None]:
    try:
        yield
    except RequestError as error:  # a copy, since requests that share a job share its error
        raise error.at(param, prefix=param) from None
