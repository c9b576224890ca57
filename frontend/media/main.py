"""A media process, titled "decoder N". It is stateless, so it can be killed at any time."""

import warnings

import msgspec
import numpy as np
import pillow_heif
import zmq
from blake3 import blake3
from PIL import AvifImagePlugin, Image

from ...engine.ipc.transport import Channel
from ...engine.protocol import EncoderItem
from ...engine.sizing.host import usable_cores
from ..errors import InvalidImage
from ..families import FAMILIES, Size, VideoHeader
from .image import read_pixels, read_size
from .messages import Ack, Decode, Decoded, Header, Job, ReadHeader, Refused, Reply


async def main(socket: zmq.Socket) -> None:
    warnings.simplefilter("ignore")  # odd metadata in a client's file must not fill the log
    Image.MAX_IMAGE_PIXELS = None  # `check_size` applies our own limit
    Image.init()
    AvifImagePlugin.DEFAULT_MAX_THREADS = usable_cores()
    pillow_heif.register_heif_opener(decode_threads=usable_cores())
    channel = Channel[Job](socket, Job)
    channel.send(Ack())
    while True:
        job = await channel.receive(None)
        channel.send(Ack())
        channel.send(_run_job(job))
        del job  # frees the file while idle


def _run_job(job: Job) -> Reply:
    try:
        return Header(_read_header(job)) if isinstance(job, ReadHeader) else _decode(job)
    except InvalidImage as error:
        return Refused(error.message)
    except MemoryError:
        return Refused(f"There is too little memory to decode the {job.kind}. Scale it down.")
    except Exception as error:  # Pillow's plug-ins and FFmpeg raise errors of every kind
        reason = str(error).strip().rstrip(".") or type(error).__name__
        return Refused(
            f"The {job.kind} is cut off or damaged ({reason:.200}). Send the whole file."
        )


def _read_header(job: ReadHeader) -> Size | VideoHeader:
    if job.kind == "image":
        return read_size(job.file.tobytes())
    from .video import read_video_header  # PyAV is optional

    return read_video_header(job.file.tobytes())


def _decode(job: Decode) -> Decoded:
    preprocessor = msgspec.msgpack.decode(job.settings, type=FAMILIES[job.family])
    layout = preprocessor.layout_of(job.header)
    if isinstance(job.header, VideoHeader):
        from .video import read_frames

        items = preprocessor.cut_video(read_frames(job.file.tobytes(), layout.frames), layout)
    else:
        image = read_pixels(job.file.tobytes())
        if image.size != job.header:
            raise ValueError(f"its header says {job.header}, but its pixels are {image.size}")
        items = preprocessor.cut(image)
    return Decoded(
        [
            EncoderItem(_digest(pixels, job.settings), pixels, shape.patches, shape.tokens)
            for pixels, shape in zip(items, layout.items, strict=True)
        ]
    )


def _digest(pixels: np.ndarray, settings: bytes) -> bytes:
    hasher = blake3(msgspec.msgpack.encode([settings, pixels.shape]))
    return hasher.update(pixels.ravel().data).digest()
