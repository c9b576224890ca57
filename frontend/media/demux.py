"""Opens a video file with FFmpeg, and reads its packets on one continuous clock."""

import io
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import av
from av.container import InputContainer
from av.error import ArgumentError, InvalidDataError
from av.format import Flags
from av.stream import Disposition

from ..errors import InvalidImage
from .image import IMAGE_SIGNATURE, SIGNATURES, VIDEO_SIGNATURE, describe_file
from .limits import MAX_FRAME_PIXELS

CODEC_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}
# No playlists, and nothing else that would open another file. No MPEG-PS either: it times only
# some frames, and FFmpeg's guess for the others is wrong.
CONTAINER_OPTIONS = {
    "format_whitelist": (
        "mov,matroska,avi,flv,asf,ogg,ivf,mxf,yuv4mpegpipe,mpegts,mpegvideo,h264,hevc"
    ),
    "protocol_whitelist": "none",
    "enable_drefs": "0",
}
IMAGE_BRANDS = ("avif", "hei", "mif")  # AVIF and HEIC share MP4's container
# A broadcast's clock that jumps further was reset. A shorter step forward is a still picture.
CLOCK_STEPS_S = -0.25, 3600


def open_video(data: bytes) -> tuple[InputContainer, av.VideoStream]:
    try:
        container = av.open(
            io.BytesIO(data),
            "r",
            options=CODEC_OPTIONS,
            container_options=CONTAINER_OPTIONS,
            metadata_errors="ignore",
            io_open=_refuse_to_open,
        )
    except (ArgumentError, InvalidDataError, EOFError):
        raise _unreadable(data) from None
    if container.metadata.get("major_brand", "").startswith(IMAGE_BRANDS):
        container.close()
        raise _unreadable(data)
    cover = Disposition.attached_pic
    stream = next((s for s in container.streams.video if not s.disposition & cover), None)
    if stream is None or stream.codec_context is None:
        container.close()
        raise InvalidImage("The file has no video track that can be decoded. Send H.264 or VP9.")
    stream.codec_context.options = dict(CODEC_OPTIONS)
    return container, stream


def _unreadable(data: bytes) -> InvalidImage:
    if re.match(VIDEO_SIGNATURE, data) and not re.match(IMAGE_SIGNATURE, data):
        return InvalidImage("The video is cut off or damaged. Send the whole file.")
    kinds = {IMAGE_SIGNATURE: "an image"}
    return InvalidImage(
        f"The file ({len(data)} bytes) is {describe_file(data, SIGNATURES | kinds)}. "
        "Send an MP4, MOV, WebM, MKV, AVI or MPEG-TS video."
    )


def _refuse_to_open(*_: Any) -> NoReturn:
    raise InvalidImage("The video refers to another file. Send one that holds its own frames.")


def has_only_dts(container: InputContainer, stream: av.VideoStream) -> bool:
    """These formats store no PTS, and for these codecs FFmpeg's guess is wrong."""
    lacks_pts = container.format.name in ("avi", "asf", "h264", "hevc")
    return lacks_pts and stream.codec_context.name in ("h264", "hevc")


def read_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """The packets of every stream. Each of `stream` has a PTS, even where the file gives none."""
    broadcast = container.format.flags & Flags.ts_discont.value
    only_dts = has_only_dts(container, stream)
    min_step, max_step = (step_s / (stream.time_base or 1) for step_s in CLOCK_STEPS_S)
    offset, last_dts, duration = 0, None, 0
    for packet in container.demux():
        # A broadcast's packet may only have a gap. Any other was cut short by the end of the file.
        if not packet.size or (packet.is_corrupt and not broadcast):
            continue
        if packet.stream_index == stream.index:
            expected_dts = (last_dts or 0) + duration
            dts = expected_dts if packet.dts is None else packet.dts + offset
            if broadcast and last_dts is not None and not min_step <= dts - last_dts <= max_step:
                offset, dts = offset + expected_dts - dts, expected_dts
            packet.pts = dts if only_dts or packet.pts is None else packet.pts + offset
            last_dts, duration = dts, packet.duration or 1
        yield packet
