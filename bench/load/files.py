"""Workloads made of the user's own JSONL file or folder of images."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pi_heif
from blake3 import blake3
from PIL import Image, UnidentifiedImageError

from ...engine.errors import VergenceError
from ...frontend.batches.lines import Line, Request, as_list, read_line_at, read_lines
from ...frontend.media.sources import local_path, read_data_url, scheme_of
from ..client import Json
from ..photos import data_url, speckled, user_turn
from ..workloads import Inputs, Workload, greedy

IMAGE_SUFFIXES = ".avif .bmp .gif .heic .heif .jpeg .jpg .png .tif .tiff .webp"
FOLDER_TOKENS = 64
DEFAULT_TOKENS = 128  # for a line with no limit of its own, which might fill the context
CONCURRENCY = 4


def user_workload(path: Path, prompt: str, verbatim: bool) -> Workload:
    """Validates every request up front. Each pass is salted anew; repeats within one are kept."""
    pi_heif.register_heif_opener()
    with _errors_at(str(path)):
        read, places = _folder(path, prompt) if path.is_dir() else _jsonl(path)
    source, has_images = blake3(), False
    for index, place in enumerate(places):
        with _errors_at(place):
            for container, key in _inline_images(read(index)):
                data, has_images = _image_bytes(container[key], path), True
                Image.open(io.BytesIO(data)).verify()
                source.update(data)

    def conversation(inputs: Inputs, index: int) -> list[Json]:
        pass_number, index = divmod(index, len(places))
        with _errors_at(places[index]):
            body = read(index)
            for container, key in _inline_images(body):
                data = _image_bytes(container[key], path)
                data = data if verbatim else speckled(data, inputs.seed(pass_number))
                container[key] = data_url(data)
        return [body if verbatim else _with_prefix(f"{inputs.tag(pass_number)}. ", body)]

    return Workload(
        path.resolve().name,
        "The user's own requests",
        conversation,
        len(places),
        CONCURRENCY,
        images="other" if has_images else None,
        cold=False,
        source=source.hexdigest(),
    )


def _folder(folder: Path, prompt: str) -> tuple[Callable[[int], Json], list[str]]:
    files = sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in IMAGE_SUFFIXES.split()
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )
    if not files:
        raise ValueError(f"It holds no images ({IMAGE_SUFFIXES}).")

    def read(index: int) -> Json:
        return greedy(user_turn(files[index].read_bytes(), prompt), FOLDER_TOKENS)

    return read, [str(file) for file in files]


def _jsonl(path: Path) -> tuple[Callable[[int], Json], list[str]]:
    if not path.is_file():
        raise ValueError("It is read more than once, so it must be a regular file.")
    if path.suffix.lower() in IMAGE_SUFFIXES.split():
        raise ValueError("It is an image. Name the folder that holds it.")
    with path.open("rb") as file:
        lines = [(line.number, line.offset) for line in read_lines(file) if line.text != b""]
    if not lines:
        raise ValueError("It is empty. Write one request on each line.")

    def read(index: int) -> Json:
        with path.open("rb") as file:
            return _body(read_line_at(file, *lines[index]))

    return read, [f"{path}, line {number}" for number, _ in lines]


def _body(line: Line) -> Json:
    if line.text is None:
        raise ValueError("It is too long. Send smaller images.")
    try:
        fields = msgspec.json.decode(line.text)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{error}. Write one whole request on each line, in UTF-8.") from None
    body = fields.get("body", fields) if isinstance(fields, dict) else None
    match body:
        case {"messages": [_, *_] as messages} if all(isinstance(m, dict) for m in messages):
            pass
        case {"prompt": str()} if "messages" not in body:
            pass
        case _:
            raise ValueError(
                'It is not a request. Write an object with a list of "messages" or a text '
                '"prompt", or a batch line whose "body" is one.'
            )
    limited = body.get("max_tokens") or body.get("max_completion_tokens")
    return {"temperature": 0} | body | ({} if limited else {"max_tokens": DEFAULT_TOKENS})


def _inline_images(body: Json) -> Iterator[tuple[Any, int | str]]:
    """Yields (container, key) for each path or data URL. The server fetches http URLs itself."""
    listed = as_list(body.get("images"))  # those of a raw prompt
    places: list[tuple[Any, int | str]] = [(listed, index) for index in range(len(listed))]
    for part in Request("", body, 0).media_parts():
        if isinstance(part.get("image_url"), str):
            part["image_url"] = {"url": part["image_url"]}
        match part:
            case {"image_url": {"url": _} as image}:
                places.append((image, "url"))
    for container, key in places:
        if isinstance(container[key], str) and scheme_of(container[key]) not in ("http", "https"):
            yield container, key


def _image_bytes(url: str, path: Path) -> bytes:
    if scheme_of(url) == "data":
        return read_data_url(url)
    file = local_path(url, True, None) if scheme_of(url) else path.parent / url
    if not file or not os.path.isfile(file):  # noqa: PTH113
        raise ValueError(f"{url!r:.200} is neither a URL nor a file, seen from {path.parent}.")
    return file.read_bytes()


def _with_prefix(tag: str, body: Json) -> Json:
    if "messages" not in body:
        return body | {"prompt": tag + body["prompt"]}
    first = body["messages"][0]
    if isinstance(content := first.get("content"), str):
        first["content"] = tag + content
    else:
        first["content"] = [{"type": "text", "text": tag}, *as_list(content)]
    return body


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise VergenceError(f"{place}: An image is not in any known format.") from None
    except (
        VergenceError,
        Image.DecompressionBombError,
        OSError,
        RecursionError,
        SyntaxError,  # what Pillow raises for a broken PNG
        ValueError,
    ) as error:
        raise VergenceError(f"{place}: {error}") from None
