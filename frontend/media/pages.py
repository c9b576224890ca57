"""Documents, which are files of pages, and the choice of pages from one."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ..errors import InvalidImage
from ..families import Size

HEAD_BYTES = 1024  # within which a PDF's header may start
TIFF_SIGNATURE = rb"II[*+]\0|MM\0[*+]"
PDF_SIGNATURE = rb"(?s)(?!\xff\xd8|\x89PNG|GIF8|RIFF|II|MM|PK|....ftyp).*?%PDF-"
PAGE_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:([-\N{EN DASH}])\s*(\d{1,9})?\s*)?")
MAX_RANGES = 1024


class PageRange(NamedTuple):
    first: int  # from 1
    last: int | None  # None is the file's last


PageRanges = tuple[PageRange, ...]
ALL_PAGES = (PageRange(1, None),)


class Page(Struct, frozen=True, array_like=True):
    number: int  # from 1
    index: int  # within the file, which in a TIFF may also hold thumbnails
    size: Size


def is_pdf(head: bytes) -> bool:
    return re.match(PDF_SIGNATURE, head[:HEAD_BYTES]) is not None


def is_document(head: bytes) -> bool:
    return is_pdf(head) or re.match(TIFF_SIGNATURE, head) is not None


def parse_pages(text: str) -> PageRanges:
    """Reads "1-3,7,9-". Raises ValueError."""
    ranges = []
    for piece in text.strip(", ").split(",", MAX_RANGES - 1):
        if not (match := PAGE_RANGE.fullmatch(piece)):
            raise ValueError(f'{text!r:.80} is no list of pages. Write one such as "1-3,7"')
        first = int(match[1])
        last = int(match[3]) if match[3] else None if match[2] else first
        if first < 1:
            raise ValueError("pages are counted from 1")
        if last is not None and last < first:
            raise ValueError(f"{first}-{last} runs backwards. Write {last}-{first}")
        ranges.append(PageRange(first, last))
    return tuple(ranges)


def split_pages(name: str) -> tuple[Path, str | None]:
    """Reads "report.pdf#page=1-3" from a command line. A file of that very name wins."""
    name = os.path.expanduser(name)  # noqa: PTH111 (Path's raises for an unknown user)
    chosen = re.fullmatch(r"(?s)(.+)#pages?=(.+)", name)
    if not chosen or os.path.exists(name):  # noqa: PTH110 (Path's raises for a long name)
        return Path(name), None
    return Path(chosen[1]), chosen[2]


def chosen_pages(ranges: PageRanges, total: int) -> list[range]:
    """The page numbers in the order asked for, of a file with `total` pages."""
    for first, last in ranges:
        if (number := last or first) > total:
            has = "only 1 page" if total == 1 else f"{total} pages"
            raise InvalidImage(f"There is no page {number}: the file has {has}. Change pages.")
    return [range(first, (last or total) + 1) for first, last in ranges]
