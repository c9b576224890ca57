"""Numbers a video's frames as if its frame rate were constant.

Frame N is the one on screen at N / fps seconds. Timestamps then stay right at a variable frame
rate, as in a screen recording.
"""

from collections.abc import Sequence

import numpy as np

JITTER_S = 0.02  # a frame that is this late still counts as on time
SINGLE_FRAME_FPS = 24.0


class Timeline:
    def __init__(self, times_s: np.ndarray, declared_fps: float = 0.0) -> None:
        """The declared frame rate is exact, so it is used unless the times contradict it."""
        self._times_s = times_s - times_s[0]
        intervals, span_s = len(times_s) - 1, float(self._times_s[-1])
        if not span_s:
            self.fps = declared_fps or SINGLE_FRAME_FPS
        elif abs(span_s * declared_fps - intervals) < 0.5:
            self.fps = declared_fps
        else:
            self.fps = intervals / span_s

    def __len__(self) -> int:
        return len(self._times_s)

    def on_screen(self, numbers: Sequence[int]) -> list[int]:
        """For each frame number, the position among the stored frames of the one to show."""
        times_s = np.array(numbers) / self.fps + min(0.5 / self.fps, JITTER_S)
        return (np.searchsorted(self._times_s, times_s, side="right") - 1).tolist()
