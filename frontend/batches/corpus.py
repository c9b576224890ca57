"""The images, videos and pages in the files and folders that `vergence batch` is given."""

import asyncio
import hashlib
import logging
import os
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from blake3 import blake3

from ..errors import ImageFetchFailed, RequestError
from ..media.limits import HEADER_TIMEOUT_S, MAX_QUEUE_WAIT_S, Kind
from ..media.messages import Pages, ReadPages
from ..media.pages import ALL_PAGES, PageRange, chosen_pages, parse_pages, split_pages
from ..media.pool import MediaPool
from ..media.sources import local_document
from .errors import BatchError

IMAGE_SUFFIXES = {
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pdf",
    ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
}  # fmt: skip
VIDEO_SUFFIXES = {
    ".3gp", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv",
    ".webm", ".wmv",
}  # fmt: skip
HIDDEN_ON_WINDOWS = {"thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}

logger = logging.getLogger("vergence")


@dataclass
class Input:
    """One file. `Corpus.inspect` fills in all but its name and the pages asked for."""

    path: str  # as given
    ranges: list[PageRange] = field(default_factory=list)
    digest: str = ""
    pages: Sequence[int | None] = (None,)  # None stands for the whole file
    refusal: RequestError | None = None  # why it cannot be read

    @property
    def kind(self) -> Kind:
        return "video" if Path(self.path).suffix.lower() in VIDEO_SUFFIXES else "image"

    def custom_id(self, page: int | None) -> str:
        name = os.fsencode(self.path).decode(errors="backslashreplace")
        return f"{name}#page={page}" if page else name


class Corpus:
    def __init__(self, names: Sequence[str], outputs: Sequence[Path]) -> None:
        """Finds the files, which blocks. The run's own `outputs` are not counted."""
        self._inputs: dict[Path, Input] = {}
        self._outputs = {path.resolve() for path in outputs}
        self._others = Counter[str]()
        self.root = Path(os.path.commonpath(list(map(self._add, names))))  # holds them all
        if self._others:
            kinds = ", ".join(f"{n} {suffix}" for suffix, n in self._others.most_common(8))
            logger.warning(
                "Passing over %d file(s) not named as an image, a PDF or a video: %s",
                self._others.total(),
                kinds,
            )
        if not self._inputs:
            raise BatchError(f"There is no image, PDF or video in {', '.join(names):.500}.")

    def __len__(self) -> int:
        return len(self._inputs)

    def __iter__(self) -> Iterator[Input]:
        return iter(self._inputs.values())

    def place_of(self, each: Input) -> Path:
        """Its path below the root."""
        return _absolute(each.path).relative_to(self.root)

    async def inspect(self) -> AsyncGenerator[Input]:
        """Hashes each file, and counts the pages of documents in a process that can be killed."""
        pool = MediaPool([0], HEADER_TIMEOUT_S, MAX_QUEUE_WAIT_S)
        try:
            for each in self:
                try:
                    await _inspect(each, pool)
                except RequestError as error:
                    each.refusal = error.detached()
                yield each
        finally:
            await pool.close()

    def _add(self, name: str) -> Path:
        """Returns the folder that it is, or is in."""
        path, pages = split_pages(name)
        given = name.rpartition("#page")[0] if pages else name
        given = os.path.expanduser(given)  # noqa: PTH111 (a Path would drop a leading ./)
        if path.is_dir() and not pages:
            for file in self._walk(given, set()):
                self._enter(file, ALL_PAGES)
            return _absolute(given)
        if not path.is_file():
            raise BatchError(f"{path} is neither a file nor a folder. Check the path.")
        try:
            self._enter(given, parse_pages(pages) if pages else ALL_PAGES)
        except ValueError as error:
            raise BatchError(f"Invalid pages in {name}: {error}.") from None
        return _absolute(given).parent

    def _enter(self, path: str, ranges: Sequence[PageRange]) -> None:
        self._inputs.setdefault(_absolute(path), Input(path)).ranges += ranges

    def _walk(self, folder: str, seen: set[Path]) -> Iterator[str]:
        """In the order of names. It follows links, but enters no folder twice."""
        if (real := Path(folder).resolve()) in seen:
            return
        seen.add(real)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            logger.warning("Passing over the folder %s: %s", folder, error.strerror)
            return
        for entry in entries:
            suffix = Path(entry.name).suffix.lower()
            hidden = entry.name.startswith(".") or entry.name.lower() in HIDDEN_ON_WINDOWS
            if hidden:
                continue
            if os.path.isdir(entry):  # noqa: PTH112 (the entry's own raises for a looping link)
                yield from self._walk(entry.path, seen)
            elif suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES:
                yield entry.path
            elif self._outputs.isdisjoint([real / entry.name, real, *real.parents]):
                self._others[suffix or "without a suffix"] += 1


async def _inspect(each: Input, pool: MediaPool) -> None:
    document = await asyncio.to_thread(local_document, Path(each.path))
    each.digest = await asyncio.to_thread(_digest, Path(each.path))
    total = 1
    if document:
        counted = await pool.run(ReadPages(document, dpi=0, ranges=ALL_PAGES, most=0))
        assert isinstance(counted, Pages)
        total = counted.count
    pages = sorted(set(chain(*chosen_pages(tuple(each.ranges), total))))
    if document and (document.is_pdf or total > 1):
        each.pages = pages


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, blake3).hexdigest()[:32]  # pyright: ignore[reportArgumentType]
    except OSError as error:
        raise ImageFetchFailed(f"Cannot read the file: {error.strerror}.") from None


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would rename linked files)
