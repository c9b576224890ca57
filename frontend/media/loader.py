"""The one path from an image's or a video's source to its encoder items.

It has two steps, so that a request can be refused before any pixels are decoded: `open` gets the
files and their headers, and `decode` reserves memory and fills it.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from blake3 import blake3

from ...engine.config import EngineConfig
from ...engine.errors import StartupError
from ...engine.protocol import EncoderItem
from ...engine.sizing.host import usable_cores
from ..errors import RequestError
from ..families import FAMILIES, Clip, Layout, Preprocessor, Size
from ..threads import Threads
from . import limits, sources
from .addresses import HostGuard
from .budget import FetchBudget, PixelBudget, Reservation
from .cache import SharedCache
from .limits import Kind
from .messages import Decode, Decoded, Header, ReadHeader
from .pool import MediaPool
from .sources import ImageSource

Argument = TypeVar("Argument")
Result = TypeVar("Result")
Fetching = Callable[[], AbstractContextManager[None]]  # entered for each download or read of a file

GIB = 1 << 30
HEADER_CACHE_BYTES, HEADER_BYTES = 1 << 20, 256
OPENINGS_PER_REQUEST = 2


@dataclass(frozen=True, eq=False)
class MediaRequest:
    source: ImageSource
    preprocessor: Preprocessor
    param: str  # its place in the request
    kind: Kind = "image"


@dataclass(frozen=True, eq=False)
class OpenMedia:
    request: MediaRequest
    file: np.ndarray
    file_digest: bytes
    header: Size | Clip
    layout: Layout

    @property
    def key(self) -> tuple[bytes, Kind, Preprocessor]:
        return self.file_digest, self.request.kind, self.request.preprocessor


class MediaLoader:
    def __init__(self, config: EngineConfig) -> None:
        from .fetch import Fetcher  # aiohttp is slow to import, and decoders never need it

        self._new_fetcher = lambda: Fetcher(HostGuard(config.allowed_media_domains))
        self._allowed_folder = _allowed_folder(config)
        self._wait_s = min(limits.MAX_QUEUE_WAIT_S, config.request_timeout / 2)
        self.pixels = PixelBudget(int(config.media_memory_gb * GIB), self._wait_s)
        self.fetched = FetchBudget(limits.MAX_TOTAL_FETCHED_BYTES, limits.MAX_REQUEST_FETCHED_BYTES)
        cache_gb = 0 if config.disable_mm_preprocessor_cache else config.mm_processor_cache_gb
        self._items = SharedCache[list[EncoderItem]](int(cache_gb * GIB))
        self._headers = SharedCache[Size | Clip](HEADER_CACHE_BYTES)
        self._threads = Threads("media")
        self._started = AsyncExitStack()

    def start(self) -> None:
        count = min(usable_cores(), limits.MAX_DECODERS)
        # Headers have a process to themselves, so that refusals never queue behind decoding.
        self._inspector = MediaPool([0], limits.HEADER_TIMEOUT_S, self._wait_s)
        self._decoders = MediaPool(range(1, count + 1), limits.DECODE_TIMEOUT_S, self._wait_s)
        self._fetcher = self._new_fetcher()
        for part in (self._inspector, self._decoders, self._fetcher):
            self._started.push_async_callback(part.close)

    async def close(self) -> None:
        self._threads.close()
        await self._started.aclose()

    @asynccontextmanager
    async def open(
        self, requests: Sequence[MediaRequest], trusted: bool, fetching: Fetching = nullcontext
    ) -> AsyncIterator[list[OpenMedia]]:
        """The files are held, and counted, until the block ends."""
        # Queues are served in order, so a request that keeps few places in them starves nobody.
        turns = asyncio.Semaphore(OPENINGS_PER_REQUEST)

        async def open_one(request: MediaRequest) -> OpenMedia:
            source = request.source
            if isinstance(source, str) and sources.scheme_of(source) in ("http", "https"):
                with fetching():
                    data = await self._download(source, request.kind, holder)
                async with turns:
                    return await self._inspect(request, data)
            async with turns:
                data = await self._read(request, trusted, holder, fetching)
                return await self._inspect(request, data)

        with self.fetched.holder() as holder:
            yield await _all((request.param, open_one, request) for request in requests)

    async def decode(
        self, images: Sequence[OpenMedia], owner: object = None
    ) -> tuple[list[list[EncoderItem]], Reservation]:
        """Each image's items, and the reservation to release when they are no longer held."""
        turns = asyncio.Semaphore(len(self._decoders))

        async def decode_one(image: OpenMedia) -> list[EncoderItem]:
            async with turns:
                size = image.layout.pixel_bytes
                return await self._items.get(image.key, size, lambda: self._decode(image))

        unique = {image.key: image for image in images}
        # Cached pixels count too: the request keeps them alive after the cache lets go.
        needed = sum(image.layout.pixel_bytes for image in unique.values())
        reservation = await self.pixels.reserve(needed, owner)
        try:
            decoded = await _all((i.request.param, decode_one, i) for i in unique.values())
        except BaseException:
            reservation.release()
            raise
        items = dict(zip(unique, decoded, strict=True))
        return [items[image.key] for image in images], reservation

    async def _download(self, url: str, kind: Kind, holder: object) -> bytes:
        patience_s = limits.FETCH_TIMEOUT_S / 2  # else our own delay would be blamed on the host
        account = partial(self.fetched.take, holder, timeout_s=patience_s)
        return await self._fetcher.fetch(url, account, kind)

    async def _read(
        self, request: MediaRequest, trusted: bool, holder: object, fetching: Fetching
    ) -> bytes:
        source = request.source
        path = await self._threads.run(sources.local_path, source, trusted, self._allowed_folder)
        if path is None:
            return await self._threads.run(sources.read_inline, source, request.kind)
        with fetching():
            size = await self._threads.run(sources.file_size, path, request.kind)
            await self.fetched.take(holder, size, self._wait_s)
            return await self._threads.run(sources.read_file, path, size)

    async def _inspect(self, request: MediaRequest, data: bytes) -> OpenMedia:
        job = ReadHeader(np.frombuffer(data, np.uint8), request.kind)
        digest = await self._threads.run(lambda: blake3(data).digest())
        header = await self._headers.get(
            (digest, job.kind), HEADER_BYTES, lambda: self._header(job)
        )
        return OpenMedia(request, job.file, digest, header, request.preprocessor.layout_of(header))

    async def _header(self, job: ReadHeader) -> Size | Clip:
        # Counting a video's frames takes a pass over the file, for which no image should wait.
        reply = await (self._inspector if job.kind == "image" else self._decoders).run(job)
        assert isinstance(reply, Header)
        return reply.header

    async def _decode(self, image: OpenMedia) -> list[EncoderItem]:
        preprocessor = image.request.preprocessor
        family = next(name for name, kind in FAMILIES.items() if kind is type(preprocessor))
        settings = msgspec.msgpack.encode(preprocessor)
        reply = await self._decoders.run(Decode(image.file, image.header, family, settings))
        assert isinstance(reply, Decoded)
        return reply.items


async def _all(
    calls: Iterable[tuple[str, Callable[[Argument], Awaitable[Result]], Argument]],
) -> list[Result]:
    """Runs calls together. The first failure cancels the rest, and names its call's `param`."""

    async def run(
        param: str, function: Callable[[Argument], Awaitable[Result]], argument: Argument
    ) -> Result:
        try:
            return await function(argument)
        except RequestError as error:  # a copy, since requests that share work share its error
            raise type(error)(f"{param}: {error.message}", param) from None

    tasks = [asyncio.create_task(run(*call)) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _allowed_folder(config: EngineConfig) -> Path | None:
    if not config.allowed_local_media_path:
        return None
    folder = Path(config.allowed_local_media_path).expanduser().resolve()
    if not folder.is_dir():
        raise StartupError(f"--allowed-local-media-path must be a folder, and {folder} is not.")
    return folder
