"""Small test videos, and the message parts that carry them in a request."""

import base64
import io
from fractions import Fraction

import av
import numpy as np

from .photos import photo


def panning(count, size=(96, 64), name="coffee.png"):
    """Frames of a photo that slides sideways, so that no two are alike."""
    pixels = np.asarray(photo(name, size))
    return [np.roll(pixels, 3 * index, axis=1) ^ np.uint8(index // 16) for index in range(count)]


def clip(
    frames=24,
    fps=8,
    *,
    container="mp4",
    codec="libx264",
    times_ms=None,
    rotation=0,
    mirror=False,
    muxer=None,
    tags=None,
    **more,
):
    """A video file's bytes. `frames` is a count or RGB arrays.

    `muxer` holds the container's options, `tags` attributes of the codec, and `more` its options.
    """
    frames = panning(frames) if isinstance(frames, int) else frames
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=muxer) as output:
        stream = output.add_stream(codec, rate=fps, options={k: str(v) for k, v in more.items()})
        stream.height, stream.width, _ = frames[0].shape
        tick = Fraction(1, 1000) if times_ms else 1 / Fraction(fps)
        stream.codec_context.time_base = tick
        for name, value in (tags or {}).items():
            setattr(stream.codec_context, name, value)
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = times_ms[index] if times_ms else index, tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def without_packets(data, numbers, container):
    """A copy of a video that lacks these packets, which are numbered in decode order."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", container) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(source.demux()):
            if packet.size and number not in numbers:
                packet.stream = stream
                output.mux(packet)
    return file.getvalue()


def frame_list(files):
    """vLLM's data URL for a video's frames."""
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files)


def every_frame(data):
    """Decodes every frame in order, without seeking: [frames, height, width, 3]."""
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def video_part(data, **fields):
    """`data` is a file's bytes or a URL."""
    url = (
        data
        if isinstance(data, str)
        else "data:video/mp4;base64," + base64.b64encode(data).decode()
    )
    return {"type": "video_url", "video_url": {"url": url, **fields}}


def ask_about_video(question, *videos):
    content = [*map(video_part, videos), {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]
