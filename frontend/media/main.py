"""A media process, titled "decoder N". It keeps no state, so it can be killed at any time."""

import re
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Protocol

import zmq
from PIL import Image

from ...engine.ipc.transport import Channel
from ..errors import InvalidImage
from ..families import Size, VideoHeader
from ..families.base import pixel_items
from . import animation, frame_list
from .image import read_pixels, read_size
from .messages import (
    Ack,
    Decode,
    Decoded,
    DecodePage,
    Header,
    Job,
    LaidOut,
    LayOut,
    Pages,
    Prepare,
    ReadHeader,
    ReadPages,
    Refused,
    Reply,
    unpacked,
)
from .pages import chosen_pages
from .pdf import Pdf
from .plugins import configure_pillow
from .rgb import SIZE_LIMITS
from .sources import FRAME_LIST
from .tiff import Tiff


class VideoReader(Protocol):
    def read_video_header(self, data: bytes) -> VideoHeader: ...

    def read_frames(self, data: bytes, numbers: Sequence[int]) -> Iterator[Image.Image]: ...


async def main(socket: zmq.Socket) -> None:
    warnings.simplefilter("ignore")  # odd metadata in a client's file must not fill the log
    configure_pillow()
    channel = Channel[Job | Prepare](socket, Job | Prepare)
    while True:
        job = await channel.receive(None)
        if isinstance(job, Prepare) and job.family:
            unpacked(job).warm_up()
        channel.send(Ack())
        if not isinstance(job, Prepare):
            channel.send(_run_job(job))
        del job  # frees the file while idle


def _run_job(job: Job) -> Reply:
    try:
        match job:
            case ReadHeader():
                return Header(_read_header(job))
            case LayOut():
                return LaidOut(unpacked(job).layout(*job.size))
            case Decode():
                return _decode(job)
            case ReadPages():
                return _read_pages(job)
            case DecodePage():
                return _decode_page(job)
    except InvalidImage as error:
        return Refused(error.message)
    except Image.DecompressionBombError:
        return Refused(f"The {job.kind} has too many pixels. {SIZE_LIMITS}")
    except MemoryError:
        return Refused(f"There is too little memory to decode the {job.kind}. Scale it down.")
    except Exception as error:  # Pillow's plug-ins and FFmpeg raise errors of every kind
        reason = str(error).strip().rstrip(".") or type(error).__name__
        return Refused(
            f"The {job.kind} is cut off or damaged ({reason:.200}). Send the whole file."
        )


def _read_header(job: ReadHeader) -> Size | VideoHeader:
    data = job.file.tobytes()
    return read_size(data) if job.kind == "image" else _video_reader(data).read_video_header(data)


def _video_reader(data: bytes) -> VideoReader:
    if data.startswith(FRAME_LIST):
        return frame_list
    if re.match(animation.SIGNATURE, data):
        return animation
    from . import video  # PyAV is optional

    return video


def _decode(job: Decode) -> Decoded:
    preprocessor = unpacked(job)
    layout = job.layout or preprocessor.layout_of(job.header)
    data = job.file.tobytes()
    if isinstance(job.header, VideoHeader):
        cut = preprocessor.cut_video(_video_reader(data).read_frames(data, layout.frames), layout)
        return Decoded(pixel_items(cut, layout, job.settings))
    image = read_pixels(data)
    if image.size != job.header:
        raise ValueError(f"its header says {job.header}, but its pixels are {image.size}")
    return Decoded(preprocessor.encoder_items(image, layout, job.settings))


@contextmanager
def _open_document(job: ReadPages | DecodePage) -> Generator[Pdf | Tiff]:
    with (
        job.file.open() as file,
        closing(Pdf(file, job.dpi) if job.file.is_pdf else Tiff(file)) as document,
    ):
        yield document


def _read_pages(job: ReadPages) -> Pages:
    with _open_document(job) as document:
        ranges = chosen_pages(job.ranges, len(document))
        if (count := sum(map(len, ranges))) > job.most:
            return Pages(count, [])
        return Pages(count, [document.page(number) for each in ranges for number in each])


def _decode_page(job: DecodePage) -> Decoded:
    preprocessor, size = unpacked(job), job.page.size
    with _open_document(job) as document:
        image, text_layer = document.render(job.page), document.text_layer(job.page)
    if image.size != size:
        raise ValueError(f"page {job.page.number} has the size {size}, but {image.size} pixels")
    layout = job.layout or preprocessor.layout(*size)
    return Decoded(preprocessor.encoder_items(image, layout, job.settings), text_layer)
