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


def clip(frames=24, fps=8, *, container="mp4", codec="libx264", times_ms=None, rotation=0, **more):
    """A video file's bytes. `frames` is a count or RGB arrays; `more` goes to the encoder."""
    frames = panning(frames) if isinstance(frames, int) else frames
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=fps, options={k: str(v) for k, v in more.items()})
        stream.height, stream.width, _ = frames[0].shape
        tick = Fraction(1, 1000) if times_ms else 1 / Fraction(fps)
        stream.codec_context.time_base = tick
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = times_ms[index] if times_ms else index, tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def every_frame(data):
    """Decodes every frame in order, without seeking: [frames, height, width, 3]."""
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def video_part(data, **fields):
    url = "data:video/mp4;base64," + base64.b64encode(data).decode()
    return {"type": "video_url", "video_url": {"url": url, **fields}}


def ask_about_video(question, *videos):
    content = [*map(video_part, videos), {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]
