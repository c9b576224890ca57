"""Decodes video files with PyAV. Native code, so only media processes call it.

Frames are numbered as if the frame rate were constant: frame N is the one on screen at N / fps
seconds. Timestamps then stay right at a variable frame rate, as in a screen recording.
"""

import bisect
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image

from ...engine.sizing.host import usable_cores
from ..errors import InvalidImage
from ..families import VideoHeader
from .image import IMAGE_SIGNATURE, SIGNATURES, describe_file
from .limits import MAX_FRAME_PIXELS, MAX_VIDEO_FRAMES

# FFmpeg is told the format and never probes for it: playlists and the like would open other files.
DEMUXERS = {
    rb"(?s)....(ftyp(?!avif|hei|mif)|moov|mdat|wide|free)": "mov",
    rb"\x1aE\xdf\xa3": "matroska",
    rb"(?s)RIFF....AVI ": "avi",
    rb"(?s)(G.{187}){3}": "mpegts",
}
NO_OTHER_FILES = {"protocol_whitelist": "none", "enable_drefs": "0"}
CODEC_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}
ROTATIONS = {
    90: Image.Transpose.ROTATE_90,
    180: Image.Transpose.ROTATE_180,
    270: Image.Transpose.ROTATE_270,
}
DURATION_TOLERANCE_S = 0.5  # by how much the header's duration may exceed that of the packets
JITTER_S = 0.02  # a frame that is this late still counts as on time
SINGLE_FRAME_FPS = 24.0


@dataclass(frozen=True)
class PacketIndex:
    """Built by demuxing the file, without decoding it. Packets are numbered in decode order."""

    frames: list[tuple[int, int]]  # each frame's PTS and packet, in presentation order
    keyframes: list[tuple[int, int]]  # the same, for the keyframes alone
    times_s: np.ndarray  # of `frames`, counted from the first
    fps: float


def read_video_header(data: bytes) -> VideoHeader:
    """Decodes only the first frame, to learn the video's rotation."""
    index = _read_index(data)
    (first,) = _decode(data, index, [0])
    return VideoHeader(first.size, len(index.frames), index.fps)


def read_frames(data: bytes, numbers: Sequence[int]) -> Iterator[Image.Image]:
    return _decode(data, _read_index(data), numbers)


def _open(data: bytes) -> tuple[InputContainer, av.VideoStream]:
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
    return container, stream


def _refuse_to_open(*_: Any) -> NoReturn:
    raise InvalidImage("The video refers to another file. Send one that holds its own frames.")


def _packets(container: InputContainer) -> Iterator[av.Packet]:
    for packet in container.demux():
        if packet.pts is None:  # AVI has only a DTS
            packet.pts = packet.dts
        if packet.size and packet.pts is not None:
            yield packet


def _read_index(data: bytes) -> PacketIndex:
    container, stream = _open(data)
    frames, keyframes, end_s = [], [], 0.0
    numbers = itertools.count()
    with container:
        if stream.width * stream.height > MAX_FRAME_PIXELS:
            raise InvalidImage(
                f"The video's frames have {stream.width}x{stream.height} pixels, and the limit is "
                f"{MAX_FRAME_PIXELS // 10**6} megapixels. Scale it down."
            )
        tick_s = {s.index: float(s.time_base or 0) for s in container.streams}
        for packet in _packets(container):
            assert packet.pts is not None
            end = packet.pts + (packet.duration or 0)
            end_s = max(end_s, end * tick_s.get(packet.stream_index, 0))
            if packet.stream_index != stream.index:
                continue
            if (number := next(numbers)) == MAX_VIDEO_FRAMES:
                raise InvalidImage(f"The video has over {number} frames. Send a shorter one.")
            if packet.is_keyframe:
                keyframes.append((packet.pts, number))
            if not packet.is_discard:  # trimmed by an edit, but later frames depend on it
                frames.append((packet.pts, number))
        if not frames:
            raise ValueError("it has no frames")
        frames.sort()
        times_s = np.array([pts - frames[0][0] for pts, _ in frames]) * tick_s[stream.index]
        declared_s = (container.duration or 0) / av.time_base
        # The last frame need not say how long it lasts.
        if end_s + np.diff(times_s).max(initial=0) + DURATION_TOLERANCE_S < declared_s:
            raise ValueError(f"it holds {end_s:.1f} of its {declared_s:.1f} seconds")
        fps = _constant_frame_rate(times_s, float(stream.average_rate or 0))
    return PacketIndex(frames, sorted(keyframes), times_s, fps)


def _constant_frame_rate(times_s: np.ndarray, declared: float) -> float:
    """The header's frame rate, which is exact, unless the timestamps contradict it."""
    intervals, span_s = len(times_s) - 1, float(times_s[-1])
    if not span_s:
        return declared or SINGLE_FRAME_FPS
    return declared if abs(span_s * declared - intervals) < 0.5 else intervals / span_s


@dataclass
class Segment:
    """Packets [first, last], which start at a keyframe, and the PTS of each frame to keep."""

    first: int
    last: int
    wanted_pts: deque[int]


def _plan_segments(index: PacketIndex, numbers: Sequence[int]) -> list[Segment]:
    segments: list[Segment] = []
    sample_times_s = np.array(numbers) / index.fps + min(0.5 / index.fps, JITTER_S)
    for position in np.searchsorted(index.times_s, sample_times_s, side="right") - 1:
        pts, packet = index.frames[position]
        earlier_keyframes = bisect.bisect_right(index.keyframes, pts, key=lambda key: key[0])
        first = min(index.keyframes[earlier_keyframes - 1][1], packet) if earlier_keyframes else 0
        if not segments or first > segments[-1].last:
            segments.append(Segment(first, packet, deque()))
        segments[-1].last = max(segments[-1].last, packet)
        segments[-1].wanted_pts.append(pts)
    return segments


def _decode(data: bytes, index: PacketIndex, numbers: Sequence[int]) -> Iterator[Image.Image]:
    """Skips the packets that no sampled frame depends on, which in a long video is most of them."""
    container, stream = _open(data)
    codec, threads = stream.codec_context, usable_cores()
    codec.options = dict(CODEC_OPTIONS)
    codec.thread_type, codec.thread_count = "AUTO", threads
    with container:
        packets = (p for p in _packets(container) if p.stream_index == stream.index)
        position = 0
        for segment in _plan_segments(index, numbers):
            needed = itertools.islice(
                packets, segment.first - position, segment.last + 1 - position
            )
            position = segment.last + 1
            for packet in itertools.chain(needed, [None]):  # None drains the decoder
                for frame in codec.decode(packet):
                    while (
                        segment.wanted_pts
                        and frame.pts is not None
                        and frame.pts >= segment.wanted_pts[0]
                    ):
                        segment.wanted_pts.popleft()
                        yield _upright(frame, threads)
            if segment.wanted_pts:
                raise ValueError("a frame is missing")
            codec.flush_buffers()


def _upright(frame: av.VideoFrame, threads: int) -> Image.Image:
    if frame.is_corrupt:
        raise ValueError("a frame is corrupt")
    image = Image.fromarray(frame.to_ndarray(format="rgb24", threads=threads))
    rotation = ROTATIONS.get(frame.rotation % 360)
    return image if rotation is None else image.transpose(rotation)
