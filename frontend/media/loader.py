"""The one path from an image's or a video's source to its encoder items.

It has two steps, so that a request can be refused before any pixels are decoded: `open` gets the
files and their headers, and `decode` reserves memory and fills it.
"""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator, Coroutine, Generator, Hashable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from blake3 import blake3
from msgspec.structs import replace

from ...engine.config import EngineConfig
from ...engine.errors import StartupError
from ...engine.fair_queue import Reservation, on_behalf_of
from ...engine.protocol import EncoderItem
from ...engine.sizing.host import usable_cores
from ...engine.sizing.memory import KEPT_MEDIA_SHARE
from ..errors import InvalidImage, RequestError
from ..families import FAMILIES, Layout, Preprocessor, Size, VideoHeader
from ..telemetry.trace import RequestTrace
from ..threads import Threads
from . import limits, sources
from .addresses import HostGuard
from .budget import DownloadAllowance, FetchBudget, PixelBudget
from .cache import SharedCache
from .decoded import DecodedMedia
from .limits import Kind
from .messages import Decode, Decoded, Header, ReadHeader
from .pool import MediaPool
from .sources import ImageSource

Result = TypeVar("Result")

GIB = 1 << 30
HEADER_CACHE_BYTES, HEADER_BYTES = 1 << 20, 256
FILES_READ_AT_ONCE = 2  # by one prompt, so that its files do not time out behind each other


@dataclass(frozen=True, eq=False)
class MediaRequest:
    source: ImageSource
    preprocessor: Preprocessor
    param: str  # its place in the request
    kind: Kind = "image"
    salt: bytes = b""  # a part of every cache key


@dataclass(frozen=True, eq=False)
class OpenMedia:
    request: MediaRequest
    file: np.ndarray
    file_digest: bytes
    header: Size | VideoHeader
    layout: Layout

    @property
    def key(self) -> tuple[bytes, Kind, Preprocessor]:
        return self.file_digest, self.request.kind, self.request.preprocessor


@dataclass(frozen=True)
class _OpenContext:
    """What the files of one prompt share while they are opened."""

    trusted: bool
    trace: RequestTrace
    holder: object  # in the fetch budget
    reads: asyncio.Semaphore


class MediaLoader:
    """Owns the media processes, the HTTP client, and their caches and budgets."""

    def __init__(self, config: EngineConfig) -> None:
        from .fetch import Fetcher  # aiohttp is slow to import, and text models never need it

        self._new_fetcher = partial(Fetcher, HostGuard(config.allowed_media_domains))
        self._allowed_folder = _allowed_folder(config)
        self._wait_s = min(limits.MAX_QUEUE_WAIT_S, config.request_timeout / 2)
        self.pixels = PixelBudget(int(config.media_memory_gb * GIB), self._wait_s)
        # For what is kept, after the prefill, in case the pixels are needed again.
        self.kept = PixelBudget(int(self.pixels.capacity * KEPT_MEDIA_SHARE), self._wait_s)
        self.fetched = FetchBudget(
            limits.MAX_TOTAL_FETCHED_BYTES,
            limits.MAX_REQUEST_FETCHED_BYTES,
            limits.SPARE_FETCHED_BYTES,
        )
        cache_gb = 0 if config.disable_mm_preprocessor_cache else config.mm_processor_cache_gb
        self._items = SharedCache[list[EncoderItem]](int(cache_gb * GIB))
        self._headers = SharedCache[Size | VideoHeader](HEADER_CACHE_BYTES)
        self._threads = Threads("media")
        self._started = AsyncExitStack()

    def start(self) -> None:
        count = min(usable_cores(), limits.MAX_DECODERS)
        # Headers have a process to themselves, so that refusals never queue behind decoding.
        headers, decoders = [0, count + 2], range(1, count + 2)  # the last of each is a spare
        self._header_pool = MediaPool(headers, limits.HEADER_TIMEOUT_S, self._wait_s, spares=1)
        self._decode_pool = MediaPool(decoders, limits.DECODE_TIMEOUT_S, self._wait_s, spares=1)
        self._fetcher = self._new_fetcher()  # needs the event loop
        for part in (self._header_pool, self._decode_pool, self._fetcher):
            self._started.push_async_callback(part.close)

    async def close(self) -> None:
        self._threads.close()
        await self._started.aclose()

    @asynccontextmanager
    async def open(
        self, requests: Sequence[MediaRequest], trusted: bool, trace: RequestTrace
    ) -> AsyncGenerator[list[OpenMedia]]:
        """The files are held, and count against the fetch budget, until the block ends."""
        with self.fetched.holder(trace) as holder:
            context = _OpenContext(trusted, trace, holder, asyncio.Semaphore(FILES_READ_AT_ONCE))
            firsts: dict[Hashable, MediaRequest] = {}
            for request in requests:
                firsts.setdefault(_location(request), request)
            with on_behalf_of(trace):
                opened = await _gather(self._open_one(each, context) for each in firsts.values())
            by_location = dict(zip(firsts, opened, strict=True))
            yield [_opened_for(request, by_location[_location(request)]) for request in requests]

    async def decode(
        self, media: Sequence[OpenMedia], owner: object = None
    ) -> tuple[list[EncoderItem], DecodedMedia]:
        """All their items in order, and the holder to release when the prompt is answered."""
        unique = {each.key: _without_source(each) for each in media}
        files = list(unique.values())
        # Cached pixels count too: the request keeps them alive after the cache evicts them.
        pixel_bytes = sum(each.layout.pixel_bytes for each in files)
        file_bytes = sum(each.file.nbytes for each in files)
        self.pixels.check(pixel_bytes)
        kept = await self.kept.reserve(min(file_bytes, pixel_bytes, self.kept.capacity), owner)
        with kept.released_on_error():
            pixels = await self.pixels.reserve(pixel_bytes, owner)
            with pixels.released_on_error():
                decoded = await self._decode_all(files, owner)
        items, by_key = _distinct(decoded), dict(zip(unique, decoded, strict=True))
        if file_bytes < pixel_bytes:
            again = partial(
                self._decode_again, files, pixel_bytes, [x.digest for x in items], owner
            )
        else:
            again = partial(self._reserve_again, items, pixel_bytes, owner)
        in_order = [item for each in media for item in by_key[each.key]]
        return in_order, DecodedMedia(items, pixels, kept, again)

    async def _decode_again(
        self, files: list[OpenMedia], size: int, digests: list[bytes], owner: object
    ) -> tuple[list[EncoderItem], Reservation]:
        pixels = await self.pixels.reserve(size, owner, patient=True)
        with pixels.released_on_error():
            items = _distinct(await self._decode_all(files, owner))
            if [item.digest for item in items] != digests:
                raise InvalidImage(
                    "A file had to be decoded a second time, and gave other pixels, so it is "
                    "probably damaged. Save it again."
                )
        return items, pixels

    async def _reserve_again(
        self, items: list[EncoderItem], size: int, owner: object
    ) -> tuple[list[EncoderItem], Reservation]:
        return items, await self.pixels.reserve(size, owner, patient=True)

    async def _decode_all(self, files: list[OpenMedia], owner: object) -> list[list[EncoderItem]]:
        jobs = asyncio.Semaphore(len(self._decode_pool))
        with on_behalf_of(owner or object()):
            return await _gather(self._decode_one(each, jobs) for each in files)

    async def _open_one(self, request: MediaRequest, context: _OpenContext) -> OpenMedia:
        source = request.source
        with _errors_naming(request.param):
            if isinstance(source, str) and sources.scheme_of(source) in ("http", "https"):
                data = await self._download(source, request.kind, context)
                async with context.reads:
                    return await self._inspect(request, data)
            async with context.reads:
                return await self._inspect(request, await self._read(request, context))

    async def _download(self, url: str, kind: Kind, context: _OpenContext) -> bytes:
        timeout_s = limits.FETCH_TIMEOUT_S / 2  # a host may drop a connection that is not read
        allowance = DownloadAllowance(self.fetched, context.holder, timeout_s)
        with context.trace.during("fetch"):
            return await self._fetcher.fetch(url, allowance, kind)

    async def _read(self, request: MediaRequest, context: _OpenContext) -> bytes:
        source, run = request.source, self._threads.run
        path = await run(sources.local_path, source, context.trusted, self._allowed_folder)
        if path is None:
            return await run(sources.read_inline, source, request.kind)
        with context.trace.during("fetch"):
            size = await run(sources.file_size, path, request.kind)
            await self.fetched.take(context.holder, size, self._wait_s)
            return await run(sources.read_file, path, size)

    async def _inspect(self, request: MediaRequest, data: bytes) -> OpenMedia:
        job = ReadHeader(np.frombuffer(data, np.uint8), request.kind)
        digest = request.salt + (await self._threads.run(blake3, data)).digest()
        key = digest, job.kind
        header = await self._headers.get(key, HEADER_BYTES, partial(self._read_header, job))
        return OpenMedia(request, job.file, digest, header, request.preprocessor.layout_of(header))

    async def _read_header(self, job: ReadHeader) -> Size | VideoHeader:
        # Counting a video's frames takes a pass over the file, for which no image should wait.
        reply = await (self._header_pool if job.kind == "image" else self._decode_pool).run(job)
        assert isinstance(reply, Header)
        return reply.header

    async def _decode_one(self, media: OpenMedia, jobs: asyncio.Semaphore) -> list[EncoderItem]:
        size = media.layout.pixel_bytes
        with _errors_naming(media.request.param):
            async with jobs:
                return await self._items.get(media.key, size, partial(self._read_pixels, media))

    async def _read_pixels(self, media: OpenMedia) -> list[EncoderItem]:
        preprocessor = media.request.preprocessor
        family = next(name for name, kind in FAMILIES.items() if kind is type(preprocessor))
        settings = msgspec.msgpack.encode(preprocessor)
        reply = await self._decode_pool.run(Decode(media.file, media.header, family, settings))
        assert isinstance(reply, Decoded)
        return [replace(item, digest=media.request.salt + item.digest) for item in reply.items]


def _location(request: MediaRequest) -> Hashable:
    """Equal for parts that name the same URL or file. Inline data is too long to compare."""
    source = request.source
    named = isinstance(source, str) and len(source) <= sources.MAX_LOCATION_LENGTH
    return (source, request.kind, request.salt) if named else request


def _opened_for(request: MediaRequest, first: OpenMedia) -> OpenMedia:
    if request is first.request:
        return first
    with _errors_naming(request.param):
        layout = request.preprocessor.layout_of(first.header)
    return dataclasses.replace(first, request=request, layout=layout)


def _without_source(media: OpenMedia) -> OpenMedia:
    """So that keeping the file does not keep its base64 too."""
    return dataclasses.replace(media, request=dataclasses.replace(media.request, source=""))


def _distinct(decoded: list[list[EncoderItem]]) -> list[EncoderItem]:
    return list({item.digest: item for items in decoded for item in items}.values())


@contextmanager
def _errors_naming(param: str) -> Generator[None]:
    try:
        yield
    except RequestError as error:  # a copy, since requests that share a job share its error
        raise error.at(param, prefix=param) from None


async def _gather(calls: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Like asyncio.gather, but the first failure cancels the rest."""
    tasks = [asyncio.create_task(call) for call in calls]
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
