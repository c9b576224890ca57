"""The one path from an image's or a video's source to its encoder items.

It has two steps, so that a request can be refused before any pixels are decoded: `open` gets the
files and their headers, and `decode` reserves memory and fills it.
"""

import asyncio
import dataclasses
import sys
from collections.abc import AsyncGenerator, Coroutine, Hashable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from ...engine.config import EngineConfig
from ...engine.errors import StartupError
from ...engine.fair_queue import Reservation, on_behalf_of
from ...engine.protocol import EncoderItem
from ...engine.sizing.host import usable_cores
from ...engine.sizing.memory import KEPT_MEDIA_SHARE
from ..errors import InvalidImage
from ..families import Preprocessor
from ..telemetry.trace import RequestTrace
from ..threads import Threads
from . import limits, sources
from .addresses import HostGuard
from .budget import FetchBudget, PixelBudget
from .cache import SharedCache
from .decoded import DecodedMedia
from .document_file import DocumentFile
from .messages import Decode, Decoded, DecodePage, Job, LayOut, Reply, packed
from .opening import (
    FileLocator,
    MediaOpener,
    MediaRequest,
    OpenContext,
    OpenMedia,
    errors_naming,
    no_stored_files,
)
from .pool import MediaPool

Result = TypeVar("Result")

GIB = 1 << 30
HEADER_CACHE_BYTES = 1 << 20
KNOWN_CACHE_BYTES, KNOWN_ITEM_BYTES = 4 << 20, 256  # for items without their pixels
CACHED_LAYOUTS = 256
FILES_READ_AT_ONCE = 2  # by one prompt, so that its files do not time out behind each other


class MediaLoader:
    """Owns the media processes, the HTTP client, and their caches and budgets."""

    def __init__(self, config: EngineConfig, preprocessor: Preprocessor | None = None) -> None:
        from .fetch import Fetcher  # aiohttp is slow to import, and text models never need it

        self._config = config
        self._warm = preprocessor if preprocessor and preprocessor.imports_torch else None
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
        self._items = SharedCache[Decoded](int(cache_gb * GIB))
        self._known = SharedCache[Decoded](KNOWN_CACHE_BYTES if cache_gb else 0)
        self._threads = Threads("media")
        self._started = AsyncExitStack()

    def start(self, locate: FileLocator = no_stored_files) -> None:
        count = min(
            usable_cores(), limits.MAX_TORCH_DECODERS if self._warm else limits.MAX_DECODERS
        )
        # Headers have a process to themselves, so that refusals never queue behind decoding.
        headers, decoders = [0, count + 2], range(1, count + 2)  # the last of each is a spare
        self._header_pool = MediaPool(headers, limits.HEADER_TIMEOUT_S, self._wait_s, spares=1)
        self._decode_pool = MediaPool(
            decoders, limits.DECODE_TIMEOUT_S, self._wait_s, spares=1, warm=self._warm
        )
        self._fetcher = self._new_fetcher()  # needs the event loop
        self._opener = MediaOpener(
            self._config,
            self._allowed_folder,
            self._fetcher,
            self.fetched,
            self._wait_s,
            self._threads,
            locate,
            self._read_header,
            SharedCache(HEADER_CACHE_BYTES),
            SharedCache(CACHED_LAYOUTS),
        )
        for part in (self._header_pool, self._decode_pool, self._fetcher):
            self._started.push_async_callback(part.close)

    async def wait_until_started(self) -> None:
        """So that the first request does not wait for a decoder's imports."""
        await self._header_pool.wait_until_started()
        await self._decode_pool.wait_until_started()

    async def close(self) -> None:
        self._threads.close()
        await self._started.aclose()

    @asynccontextmanager
    async def open(
        self, requests: Sequence[MediaRequest], trusted: bool, trace: RequestTrace
    ) -> AsyncGenerator[list[OpenMedia]]:
        """Gives a document's pages one by one. The files are held until the block ends."""
        with self.fetched.holder(trace) as holder:
            context = OpenContext(trusted, trace, holder, asyncio.Semaphore(FILES_READ_AT_ONCE))
            groups: dict[Hashable, list[MediaRequest]] = {}
            for request in requests:
                groups.setdefault(_location(request), []).append(request)
            with on_behalf_of(trace):
                opened = await _gather(self._opener.open(each, context) for each in groups.values())
            by_request = {media[0].request: media for group in opened for media in group}
            yield [each for request in requests for each in by_request[request]]

    async def decode(
        self, media: Sequence[OpenMedia], owner: object = None
    ) -> tuple[list[EncoderItem], DecodedMedia]:
        """All their items in order, and the holder to release when the prompt is answered.

        A file seen before is not decoded again, and its items have no pixels: an agent's earlier
        screenshots are in the prefix cache. If the core misses one, all are restored.
        """
        unique = {each.key: _without_source(each) for each in media}
        files = list(unique.values())
        pixel_bytes = sum(each.layout.pixel_bytes for each in files)
        file_bytes = sum({id(each.file): each.file.nbytes for each in files}.values())
        self.pixels.check(pixel_bytes)
        by_key = {key: known for key in unique if (known := self._known.peek(key))}
        new = [each for each in files if each.key not in by_key]
        keeps_files = file_bytes < pixel_bytes or bool(by_key)
        kept_bytes = min(file_bytes if keeps_files else pixel_bytes, self.kept.capacity)
        kept = await self.kept.reserve(kept_bytes, owner)
        with kept.released_on_error():
            # Cached pixels count too: the request keeps them alive after the cache evicts them.
            pixels = await self.pixels.reserve(sum(x.layout.pixel_bytes for x in new), owner)
            with pixels.released_on_error():
                fresh = await self._decode_all(new, owner)
        for each, result in zip(new, fresh, strict=True):
            by_key[each.key] = result
            self._remember(each.key, result)
        decoded = [by_key[key] for key in unique]
        items = _distinct(decoded)
        if keeps_files:
            again = partial(
                self._decode_again, files, pixel_bytes, [x.digest for x in items], owner
            )
        else:
            again = partial(self._reserve_again, items, pixel_bytes, owner)
        in_order = [item for each in media for item in by_key[each.key].items]
        text_layer = "\n".join(filter(None, (each.text_layer for each in decoded)))
        return in_order, DecodedMedia(items, pixels, kept, again, text_layer)

    def _remember(self, key: Hashable, decoded: Decoded) -> None:
        bare = replace(decoded, items=[item.without_pixels() for item in decoded.items])
        size = KNOWN_ITEM_BYTES * (len(bare.items) + 2) + sys.getsizeof(bare.text_layer)
        self._known.put(key, bare, size)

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

    async def _decode_all(self, files: list[OpenMedia], owner: object) -> list[Decoded]:
        jobs = asyncio.Semaphore(len(self._decode_pool))
        with on_behalf_of(owner or object()):
            return await _gather(self._decode_one(each, jobs) for each in files)

    async def _read_header(self, job: Job) -> Reply:
        # Counting a video's frames takes a pass over the file, for which no image should wait.
        slow = job.kind == "video" or isinstance(job, LayOut)
        return await (self._decode_pool if slow else self._header_pool).run(job)

    async def _decode_one(self, media: OpenMedia, jobs: asyncio.Semaphore) -> Decoded:
        size = media.layout.pixel_bytes
        with errors_naming(media.request.param):
            async with jobs:
                return await self._items.get(media.key, size, partial(self._read_pixels, media))

    async def _read_pixels(self, media: OpenMedia) -> Decoded:
        preprocessor, salt = media.request.preprocessor, media.request.salt
        how = *packed(preprocessor), media.layout
        if isinstance(media.file, DocumentFile):
            assert media.page
            job = DecodePage(media.file, self._config.pdf_dpi, media.page, *how)
        else:
            job = Decode(media.file, media.header, *how)
        reply = await self._decode_pool.run(job)
        assert isinstance(reply, Decoded)
        return replace(reply, items=[replace(x, digest=salt + x.digest) for x in reply.items])


def _location(request: MediaRequest) -> Hashable:
    """Equal for parts that name the same URL or file. Inline data is too long to compare."""
    source = request.source
    named = isinstance(source, str) and len(source) <= sources.MAX_LOCATION_LENGTH
    return (source, request.kind, request.salt) if named else request


def _without_source(media: OpenMedia) -> OpenMedia:
    """So that keeping the file does not keep its base64 too."""
    return dataclasses.replace(media, request=dataclasses.replace(media.request, source=""))


def _distinct(decoded: list[Decoded]) -> list[EncoderItem]:
    """Two screenshots may share a tile, and then the one with pixels is kept."""
    items = [item for each in decoded for item in each.items]
    with_pixels = {item.digest: item for item in items if item.has_pixels}
    return list(({item.digest: item for item in items} | with_pixels).values())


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
