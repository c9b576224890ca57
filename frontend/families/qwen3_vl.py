"""Qwen3-VL: images as in Qwen2-VL. In a video, a text timestamp precedes each pair of frames."""

import numpy as np
from msgspec.structs import replace

from .layout import Layout, Size, VideoHeader
from .qwen2_vl import FRAMES_PER_ITEM, VISION_END, VISION_START, Qwen2VL


class Qwen3VL(Qwen2VL, frozen=True, kw_only=True):
    """Here `video_pixels` bounds the area of all frames together, not of each."""

    def video_layout(self, video: VideoHeader) -> Layout:
        video = self.timed(video)
        layout = super().video_layout(video)
        times_s = np.reshape(layout.frames, (-1, FRAMES_PER_ITEM)) / video.fps
        first, *later = (f"<{middle:.1f} seconds>" for middle in times_s.mean(axis=1))
        # The prompt already has the first pair's VISION_START and the last pair's VISION_END.
        pad = self.video_placeholder
        text = pad + "".join(f"{VISION_END}{stamp}{VISION_START}{pad}" for stamp in later)
        return replace(layout, text=text, caption=(first, ""))

    def _sample_frames(self, video: VideoHeader) -> list[int]:
        return (
            np.linspace(0, video.frames - 1, self._frame_count(video)).round().astype(int).tolist()
        )

    def _frame_size(self, size: Size, count: int) -> Size:
        min_area, max_area = self.video_pixels
        min_area = max(min_area, self.min_frame_pixels * count)
        max_area = self._frame_area(max_area // count, count) * count
        if min(size) < self.cell:
            scale = self.cell / min(size)
            size = int(size[0] * scale), int(size[1] * scale)
        return self._smart_resize(size, min_area, max_area, frames=count + count % FRAMES_PER_ITEM)
