"""Video files, through PyAV. This runs native code, so only decoder processes call it.

A video is presented as if its frames came at a steady rate: frame N is the one on show at N / fps
seconds. Times then stay right when the true rate varies, as it does in a screen recording.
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
from ..families import Clip
from .image import IMAGE_SIGNATURE, SIGNATURES, describe
from .limits import MAX_FRAME_PIXELS, MAX_VIDEO_FRAMES

# FFmpeg is told the format and never guesses it: playlists and the like would open other files.
DEMUXERS = {
    rb"(?s)....(ftyp(?!avif|hei|mif)|moov|mdat|wide|free)": "mov",
    rb"\x1aE\xdf\xa3": "matroska",
    rb"(?s)RIFF....AVI ": "avi",
    rb"(?s)(G.{187}){3}": "mpegts",
}
NO_OTHER_FILES = {"protocol_whitelist": "none", "enable_drefs": "0"}
CODEC_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}
TURNS = {
    90: Image.Transpose.ROTATE_90,
    180: Image.Transpose.ROTATE_180,
    270: Image.Transpose.ROTATE_270,
}
MISSING_END_S = 0.5  # a header may promise this much more than the packets hold
JITTER_S = 0.02  # a frame that is this late still counts as on time
LONE_FRAME_FPS = 24.0


@dataclass(frozen=True)
class Index:
    """What a pass over the packets shows. Packets are numbered in the order of decoding."""

    shown: list[tuple[int, int]]  # each frame's timestamp and packet, in the order of showing
    keys: list[tuple[int, int]]  # those of the key frames
    times_s: np.ndarray  # of `shown`, from the first
    fps: float


def read_clip(data: bytes) -> Clip:
    """Decodes only the first frame, which tells how the video is turned."""
    index = _read_index(data)
    (first,) = _decode(data, index, [0])
    return Clip(first.size, len(index.shown), index.fps)


def read_frames(data: bytes, numbers: Sequence[int]) -> Iterator[Image.Image]:
    return _decode(data, _read_index(data), numbers)


def _open(data: bytes) -> tuple[InputContainer, av.VideoStream]:
    demuxer = next((name for mark, name in DEMUXERS.items() if re.match(mark, data)), None)
    if not demuxer:
        found = describe(data, SIGNATURES | {IMAGE_SIGNATURE: "an image"})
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
        if packet.pts is None:  # AVI has only the order of decoding
            packet.pts = packet.dts
        if packet.size and packet.pts is not None:
            yield packet


def _read_index(data: bytes) -> Index:
    container, stream = _open(data)
    shown, keys, end_s = [], [], 0.0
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
                keys.append((packet.pts, number))
            if not packet.is_discard:  # trimmed away, but later frames depend on it
                shown.append((packet.pts, number))
        if not shown:
            raise ValueError("it has no frames")
        shown.sort()
        times_s = np.array([pts - shown[0][0] for pts, _ in shown]) * tick_s[stream.index]
        promised_s = (container.duration or 0) / av.time_base
        # The last frame need not say how long it lasts.
        if end_s + np.diff(times_s).max(initial=0) + MISSING_END_S < promised_s:
            raise ValueError(f"it holds {end_s:.1f} of its {promised_s:.1f} seconds")
        fps = _steady_rate(times_s, float(stream.average_rate or 0))
    return Index(shown, sorted(keys), times_s, fps)


def _steady_rate(times_s: np.ndarray, declared: float) -> float:
    """The header's rate, which is exact, unless the timestamps contradict it."""
    intervals, span_s = len(times_s) - 1, float(times_s[-1])
    if not span_s:
        return declared or LONE_FRAME_FPS
    return declared if abs(span_s * declared - intervals) < 0.5 else intervals / span_s


@dataclass
class Run:
    """Packets [first, last], from a key frame on, and the timestamps wanted from them."""

    first: int
    last: int
    wanted: deque[int]


def _plan_runs(index: Index, numbers: Sequence[int]) -> list[Run]:
    runs: list[Run] = []
    moments_s = np.array(numbers) / index.fps + min(0.5 / index.fps, JITTER_S)
    for place in np.searchsorted(index.times_s, moments_s, side="right") - 1:
        pts, packet = index.shown[place]
        earlier_keys = bisect.bisect_right(index.keys, pts, key=lambda key: key[0])
        first = min(index.keys[earlier_keys - 1][1], packet) if earlier_keys else 0
        if not runs or first > runs[-1].last:
            runs.append(Run(first, packet, deque()))
        runs[-1].last = max(runs[-1].last, packet)
        runs[-1].wanted.append(pts)
    return runs


def _decode(data: bytes, index: Index, numbers: Sequence[int]) -> Iterator[Image.Image]:
    """Skips the packets that no wanted frame depends on, which in a long video is most."""
    container, stream = _open(data)
    codec, threads = stream.codec_context, usable_cores()
    codec.options = dict(CODEC_OPTIONS)
    codec.thread_type, codec.thread_count = "AUTO", threads
    with container:
        packets = (p for p in _packets(container) if p.stream_index == stream.index)
        position = 0
        for run in _plan_runs(index, numbers):
            needed = itertools.islice(packets, run.first - position, run.last + 1 - position)
            position = run.last + 1
            for packet in itertools.chain(needed, [None]):  # None drains the decoder
                for frame in codec.decode(packet):
                    while run.wanted and frame.pts is not None and frame.pts >= run.wanted[0]:
                        run.wanted.popleft()
                        yield _upright(frame, threads)
            if run.wanted:
                raise ValueError("a frame is missing")
            codec.flush_buffers()


def _upright(frame: av.VideoFrame, threads: int) -> Image.Image:
    if frame.is_corrupt:
        raise ValueError("a frame is corrupt")
    image = Image.fromarray(frame.to_ndarray(format="rgb24", threads=threads))
    turn = TURNS.get(frame.rotation % 360)
    return image if turn is None else image.transpose(turn)
