"""Opens a video file with FFmpeg, and reads its packets on one continuous clock."""

import io
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition

from ..errors import InvalidImage
from .image import IMAGE_SIGNATURE, SIGNATURES, describe_file
from .limits import MAX_FRAME_PIXELS

# FFmpeg is told the format and never probes for it: playlists and the like would open other files.
DEMUXERS = {
    rb"(?s)....(ftyp(?!avif|hei|mif)|moov|mdat|wide|free|skip|pnot)": "mov",
    rb"\x1aE\xdf\xa3": "matroska",
    rb"(?s)RIFF....AVI ": "avi",
    rb"FLV\x01": "flv",
    rb"0&\xb2u": "asf",
    rb"OggS": "ogg",
    rb"DKIF": "ivf",
    rb"\x06\x0e\+4": "mxf",
    rb"YUV4MPEG2": "yuv4mpegpipe",
    rb"(?s)(G.{187}){3}|.{,191}?((G.{187}){5}|(G.{191}){5})": "mpegts",  # from any byte; or M2TS
    rb"\0\0\x01\xba": "mpeg",
    rb"\0\0\x01\xb3": "mpegvideo",
    # A bare stream may start anywhere, so these look for its first parameter set.
    rb"(?s).{,8000000}?\0\0\x01\x40\x01..\xff\xff": "hevc",
    rb"(?s).{,8000000}?\0\0\x01[\x27\x47\x67][BMXdnz\xf4]": "h264",
}
NO_OTHER_FILES = {"protocol_whitelist": "none", "enable_drefs": "0"}
CODEC_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}
CLOCK_STEPS_S = -0.25, 10  # a broadcast's clock that jumps further than this was reset


def open_video(data: bytes) -> tuple[InputContainer, av.VideoStream]:
    demuxer = next(
        (name for signature, name in DEMUXERS.items() if re.match(signature, data)), None
    )
    if not demuxer:
        found = describe_file(data, SIGNATURES | {IMAGE_SIGNATURE: "an image"})
        raise InvalidImage(
            f"The file ({len(data)} bytes) is {found}. "
            "Send an MP4, MOV, WebM, MKV, AVI or MPEG-TS video."
        )
    container = av.open(
        io.BytesIO(data),
        "r",
        format=demuxer,
        options=CODEC_OPTIONS,
        container_options=NO_OTHER_FILES,
        metadata_errors="ignore",
        io_open=_refuse_to_open,
    )
    cover = Disposition.attached_pic
    stream = next((s for s in container.streams.video if not s.disposition & cover), None)
    if stream is None or stream.codec_context is None:
        container.close()
        raise InvalidImage("The file has no video track that can be decoded. Send H.264 or VP9.")
    stream.codec_context.options = dict(CODEC_OPTIONS)
    return container, stream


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
