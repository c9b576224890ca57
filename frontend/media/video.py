"""Decodes video files with PyAV. Native code, so only media processes call it."""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import av
import numpy as np
from av.container import InputContainer
from av.error import FFmpegError
from av.stream import Stream
from PIL import Image

from ...engine.sizing.host import usable_cores
from ..families import Size, VideoHeader
from .demux import has_only_dts, open_video, read_packets
from .rgb import EXIF_TRANSPOSES, SWAPS_AXES
from .timeline import Timeline
from .video_limits import check_frame_count, check_frame_size

TimedFrame = tuple[int, av.VideoFrame]  # with its PTS

# The EXIF orientation for the upper left 2x2 of a display matrix.
ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
MAX_FREEZE_S = 1.0  # for how long a frame may stand in for lost ones
REORDER_FRAMES = 8  # enough to meet a B-frame
DURATION_TOLERANCE_S = 0.5  # by how much the header's duration may exceed that of the packets


@dataclass(frozen=True)
class PacketIndex:
    """Built by demuxing, and decoding the first frames. Packets are numbered in decode order."""

    frames: list[tuple[int, int]]  # each frame's PTS and packet, in presentation order
    keyframes: list[tuple[int, int]]  # the same, for the keyframes alone
    tick_s: float  # the unit of a PTS
    timeline: Timeline  # of `frames`
    size: Size  # as shown
    orientation: int
    pts_in_decode_order: bool  # so only the decoder knows the order of the frames


@dataclass
class Segment:
    """Packets [first, last], which start at a keyframe, and the PTS of each frame to keep."""

    first: int
    last: int
    wanted_pts: deque[int]


def read_video_header(data: bytes) -> VideoHeader:
    index = _read_index(data)
    return VideoHeader(index.size, len(index.timeline), index.timeline.fps)


def read_frames(data: bytes, numbers: Sequence[int]) -> Iterator[Image.Image]:
    """Upright frames. Resizing them to the header's aspect ratio makes their pixels square."""
    index = _read_index(data)
    transpose = EXIF_TRANSPOSES.get(index.orientation)
    wanted = deque(index.frames[position] for position in index.timeline.on_screen(numbers))
    lost = 0
    # A keyframe may be damaged, or only begin an intra refresh. Then play from the start.
    for attempt in (index, replace(index, keyframes=[])):
        samples = _sample(data, attempt, _plan_segments(attempt, wanted))
        for shown_pts, frame in samples:
            pts, _ = wanted.popleft()
            lost += shown_pts != pts
            if lost > len(numbers) / 2:
                raise ValueError("most of its frames cannot be decoded")
            if (pts - shown_pts) * index.tick_s > MAX_FREEZE_S:
                raise ValueError(f"over {MAX_FREEZE_S:g} s of its frames cannot be decoded")
            if not wanted:  # the caller may stop here, and a loss may show only at the end
                next(samples, None)
            image = Image.fromarray(frame.to_ndarray(format="rgb24", threads=usable_cores()))
            yield image if transpose is None else image.transpose(transpose)
        if not wanted:
            return
    raise ValueError("a frame is missing")


def _read_index(data: bytes) -> PacketIndex:
    container, stream = open_video(data)
    frames, keyframes, stamps, end_s = [], [], [], 0.0
    with container:
        check_frame_size(stream.width, stream.height)
        tick_s = {s.index: float(s.time_base or 0) for s in container.streams}
        for packet in read_packets(container, stream):
            end = (packet.pts or 0) + (packet.duration or 0)
            end_s = max(end_s, end * tick_s.get(packet.stream_index, 0))
            if packet.stream_index != stream.index:
                continue
            if packet.is_keyframe:
                keyframes.append((packet.pts, len(stamps)))
            if not packet.is_discard:  # trimmed by an edit, but later frames depend on it
                frames.append((packet.pts, len(stamps)))
            stamps.append((packet.pts, packet.dts))
            check_frame_count(len(stamps))
        reorders = stream.codec_context.has_b_frames
        # A copy from an AVI has DTS in place of PTS, which shows as frames that come out of order.
        suspect = reorders and all(pts == dts for pts, dts in stamps)
        opening = _first_frames(data, REORDER_FRAMES if suspect else 1)
        order = [pts for pts, _ in opening]
        pts_in_decode_order = order != sorted(order) or (
            reorders and has_only_dts(container, stream)
        )
        first_pts, first = min(order), opening[0][1]
        # A recording that starts between keyframes has frames that cannot be decoded.
        start_pts = min(first_pts, _first_keyframe_pts(stream, stamps))
        frames = sorted(frame for frame in frames if frame[0] >= start_pts)
        if frames[0][0] < first_pts:
            raise ValueError("its first frames cannot be decoded")
        times_s = np.array([pts - frames[0][0] for pts, _ in frames]) * tick_s[stream.index]
        # The last frame need not say how long it lasts.
        slack_s = np.diff(times_s).max(initial=0)
        _check_whole(container, stream, len(stamps), end_s, slack_s)
        orientation = _orientation(first)
        width = max(round(first.width * (stream.sample_aspect_ratio or 1)), 1)
        return PacketIndex(
            frames,
            [] if pts_in_decode_order else sorted(keyframes),
            tick_s[stream.index],
            Timeline(times_s, float(stream.average_rate or 0)),
            (first.height, width) if orientation in SWAPS_AXES else (width, first.height),
            orientation,
            pts_in_decode_order,
        )


def _first_keyframe_pts(stream: av.VideoStream, stamps: list[tuple[int, int | None]]) -> float:
    """From the file's own index, since a damaged packet is not flagged. `stamps` are (PTS, DTS)."""
    start = min(stamp for stamp in stamps[0] if stamp is not None)  # FLV lists its header too
    keyframes = (entry.timestamp for entry in stream.index_entries if entry.is_keyframe)
    listed = next((timestamp for timestamp in keyframes if timestamp >= start), math.inf)
    return next((pts for pts, dts in stamps if dts is not None and dts >= listed), math.inf)


def _check_whole(
    container: InputContainer, stream: av.VideoStream, packets: int, end_s: float, slack_s: float
) -> None:
    """Refuses part of a finished file. A recording that broke off never declared its length."""
    reached_s = end_s
    if packets >= stream.frames:
        if container.format.name.startswith("mov"):  # a fragment's header precedes its packets
            reached_s = max(end_s, *map(_last_listed_s, container.streams))
        elif not container.format.name.startswith(("matroska", "flv", "mxf")):
            return  # FFmpeg only estimates the duration
    declared_s = (container.duration or 0) / av.time_base
    if reached_s + slack_s + DURATION_TOLERANCE_S < declared_s:
        raise ValueError(f"it holds {end_s:.1f} of its {declared_s:.1f} seconds")


def _last_listed_s(stream: Stream) -> float:
    entries = stream.index_entries
    return float(entries[-1].timestamp * (stream.time_base or 0)) if entries else 0.0


def _first_frames(data: bytes, count: int) -> list[TimedFrame]:
    container, stream = open_video(data)
    with container:
        frames = _decode(stream, _video_packets(container, stream))
        if first := list(itertools.islice(frames, count)):
            return first
    raise ValueError("none of its frames can be decoded")


def _orientation(frame: av.VideoFrame) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
    return ORIENTATIONS.get(tuple(np.sign(corner).tolist()), 1)


def _plan_segments(index: PacketIndex, wanted: Iterable[tuple[int, int]]) -> list[Segment]:
    segments: list[Segment] = []
    for pts, packet in wanted:
        earlier_keyframes = bisect.bisect_right(index.keyframes, pts, key=lambda key: key[0])
        first = min(index.keyframes[earlier_keyframes - 1][1], packet) if earlier_keyframes else 0
        if not segments or first > segments[-1].last:
            segments.append(Segment(first, packet, deque()))
        last = index.frames[-1][1] if index.pts_in_decode_order else packet
        segments[-1].last = max(segments[-1].last, last)
        segments[-1].wanted_pts.append(pts)
    return segments


def _sample(data: bytes, index: PacketIndex, segments: list[Segment]) -> Iterator[TimedFrame]:
    """Skips the packets that no sampled frame depends on, which in a long video is most of them.

    Stops early at a segment that has no frame to show in time.
    """
    container, stream = open_video(data)
    stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", usable_cores()
    with container:
        packets, position = _video_packets(container, stream), 0
        for segment in segments:
            needed = itertools.islice(
                packets, segment.first - position, segment.last + 1 - position
            )
            position = segment.last + 1
            frames = _decode(stream, needed)
            if index.pts_in_decode_order:
                frames = _restamp(frames, index)
            yield from _on_screen(frames, segment.wanted_pts)
            if segment.wanted_pts:
                return
            stream.codec_context.flush_buffers()


def _restamp(frames: Iterator[TimedFrame], index: PacketIndex) -> Iterator[TimedFrame]:
    """Times frames by counting them, so a lost one would shift all that follow."""
    for pts, _ in index.frames:
        if (decoded := next(frames, None)) is None:
            raise ValueError("some of its frames cannot be decoded")
        yield pts, decoded[1]


def _on_screen(frames: Iterable[TimedFrame], wanted_pts: deque[int]) -> Iterator[TimedFrame]:
    """Takes the wanted PTS in turn. As in a player, the frame before a lost one stays on screen."""
    shown = None
    for pts, frame in frames:
        while wanted_pts and wanted_pts[0] <= pts:
            if wanted_pts[0] == pts:
                shown = pts, frame
            if shown is None:
                return
            wanted_pts.popleft()
            yield shown
        shown = pts, frame
    while wanted_pts and shown:
        wanted_pts.popleft()
        yield shown


def _video_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    return (p for p in read_packets(container, stream) if p.stream_index == stream.index)


def _decode(stream: av.VideoStream, packets: Iterable[av.Packet]) -> Iterator[TimedFrame]:
    for packet in itertools.chain(packets, [None]):  # None drains the decoder
        try:
            frames = stream.codec_context.decode(packet)
        except MemoryError:
            raise
        except FFmpegError:  # a damaged packet
            continue
        yield from ((frame.pts, frame) for frame in frames if frame.pts is not None)
