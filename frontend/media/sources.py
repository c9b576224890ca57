"""Reads the media sources that need no network: data URLs, local files, bytes, Pillow images."""

import io
import os
import re
import stat
import threading
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

import pybase64
from PIL import Image

from ..errors import ImageFetchFailed, InvalidImage
from .document_file import DocumentFile
from .limits import MAX_IMAGE_BYTES, MAX_VIDEO_BYTES, Kind, mebibytes
from .pages import HEAD_BYTES, is_document, is_pdf
from .rgb import check_size, upright_rgb

# A string is an http(s), data or file URL, bare base64, or for Python callers a path.
ImageSource = Image.Image | os.PathLike | bytes | str

SCHEME = re.compile(r"\s{0,16}([a-z][a-z0-9+.-]{1,15}):", re.IGNORECASE)
FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(/.*)", re.IGNORECASE | re.DOTALL)
FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
FRAME_LIST = b"data:video/jpeg;base64,"
JPEG_OR_PNG = ("/9j/", "iVBOR")  # how they start in base64
MAX_LOCATION_LENGTH = 1 << 14
MAX_DATA_URL_PREFIX = 1024

_pillow_lock = threading.Lock()  # requests may share an image, whose lazy load is not thread-safe


@dataclass(frozen=True)
class StoredFile:
    """A file that was uploaded to /v1/files."""

    id: str


def scheme_of(source: ImageSource) -> str | None:
    match = SCHEME.match(source) if isinstance(source, str) else None
    return match[1].lower() if match else None


def local_path(source: ImageSource, trusted: bool, allowed_folder: Path | None) -> Path | None:
    """The file that a source names, if it names one. Raises if the caller may not read it."""
    if isinstance(source, os.PathLike):
        name = os.fsdecode(source)
    elif not isinstance(source, str) or len(source) > MAX_LOCATION_LENGTH:
        return None
    elif url := FILE_URL.fullmatch(source.strip()):
        name = unquote(url[1])
    elif trusted and (os.path.exists(source) or (not scheme_of(source) and "." in source)):  # noqa: PTH110
        name = source  # base64 has no dots
    else:
        return None
    try:
        path = Path(os.path.realpath(os.path.expanduser(name) if trusted else name))  # noqa: PTH111
    except ValueError:
        raise ImageFetchFailed(f"{name!r:.200} is not a valid path.") from None
    if not trusted and not (allowed_folder and path.is_relative_to(allowed_folder)):
        raise ImageFetchFailed(
            f"The server may not read {name!r:.200}. Send the file as a data URL, or start the "
            "server with --allowed-local-media-path set to a folder that holds it."
        )
    return path


def file_size(path: Path) -> int:
    try:
        status = path.stat()
    except OSError as error:
        raise _unreadable(path, error.strerror) from None
    if not stat.S_ISREG(status.st_mode):  # a pipe or a device might never end
        raise _unreadable(path, "It is not a regular file")
    return status.st_size


def local_document(path: Path) -> DocumentFile | None:
    """The file, if it is a PDF or a TIFF. It is not read whole, so it may have any size."""
    head = read_file(path, min(file_size(path), HEAD_BYTES))
    try:
        return DocumentFile.local(path, is_pdf(head)) if is_document(head) else None
    except OSError as error:
        raise _unreadable(path, error.strerror) from None


def read_file(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise _unreadable(path, error.strerror) from None


def read_inline(source: ImageSource, kind: Kind = "image") -> bytes:
    """The bytes of a source that carries its own content: a data URL, bytes or a Pillow image."""
    if isinstance(source, Image.Image):
        return _as_bitmap(source)
    data = source
    if isinstance(source, str):
        data = (kind == "video" and _frame_list(source)) or read_data_url(source, kind)
    assert isinstance(data, bytes)
    check_length(len(data), kind)
    return data


def read_data_url(url: str, kind: Kind = "image") -> bytes:
    """Also takes bare base64, and base64 that is wrapped, unpadded, URL-safe or percent-encoded."""
    if len(url) > 1.5 * _max_bytes(kind):  # too long even for base64 wrapped in short lines
        check_length(len(url) * 3 // 4, kind)
    scheme, start = scheme_of(url), 0
    if scheme == "data":
        start = url.find(",", 0, MAX_DATA_URL_PREFIX) + 1
        if not start:
            raise InvalidImage("The data URL has no comma. Write data:image/png;base64,DATA.")
    elif scheme:
        raise InvalidImage(f"Cannot load {scheme}: URLs. Use an http, https or data URL.")
    try:
        if start and "base64" not in url[:start].lower():
            return _unquote(url[start:])
        return _decode_base64(url[start:])
    except ValueError:
        if start:
            raise InvalidImage("The data URL is not valid base64. Encode the file again.") from None
        raise InvalidImage(
            f"{url[:80]!r} is neither a URL nor base64. Use an http, https or data URL; a file: "
            "URL works on a server started with --allowed-local-media-path."
        ) from None


def check_length(length: int, kind: Kind) -> None:
    if length > _max_bytes(kind):
        raise InvalidImage(
            f"The {kind} file has at least {length} bytes, and the limit is "
            f"{mebibytes(_max_bytes(kind))}. Scale it down or compress it."
        )


def _frame_list(url: str) -> bytes | None:
    """A data URL of frames stays base64, for a media process to split. None for any other URL."""
    start = url.find(",", 0, MAX_DATA_URL_PREFIX) + 1
    if not url[:start].lstrip().lower().startswith("data:video/jpeg;"):
        return None
    if url.find(",", start) < 0 and not url.startswith(JPEG_OR_PNG, start):
        return None  # a video file with a wrong MIME type
    check_length(len(url), "video")
    return FRAME_LIST + url[start:].encode(errors="replace")


def _max_bytes(kind: Kind) -> int:
    return MAX_IMAGE_BYTES if kind == "image" else MAX_VIDEO_BYTES


def _decode_base64(text: str) -> bytes:
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        digits = _unquote(text).translate(FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)


def _unquote(text: str) -> bytes:
    """Percent-decodes in slices: one call would take many times the text's size in memory."""
    pieces, start = [], 0
    while start < len(text):
        stop = start + (1 << 16)
        if (escape := text.find("%", stop - 2, stop)) >= 0:
            stop = escape
        pieces.append(unquote_to_bytes(text[start:stop]))
        start = stop
    return b"".join(pieces)


def _as_bitmap(image: Image.Image) -> bytes:
    """Saves a Pillow image as an uncompressed BMP, so that it takes the same path as any file."""
    check_size(*image.size)
    file = io.BytesIO()
    try:
        with _pillow_lock:
            upright_rgb(image).save(file, "BMP")
    except Exception as error:  # a lazy image may fail in any of Pillow's many ways
        raise InvalidImage(f"The Pillow image cannot be read: {error}.") from None
    return file.getvalue()


def _unreadable(path: Path, reason: str | None) -> ImageFetchFailed:
    return ImageFetchFailed(f"Cannot read {str(path)!r:.200}: {reason}. Check the path.")
