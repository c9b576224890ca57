"""A sequence's RoPE positions, computed from its media spans alone."""

import numpy as np

from ...engine.protocol import MediaSpan


def consecutive_positions(spans: list[MediaSpan], length: int) -> np.ndarray:
    return np.arange(length)[None]


def collapsed_positions(spans: list[MediaSpan], length: int) -> np.ndarray:
    """For CogVLM2: all tokens between an image's begin and end markers share one position."""
    steps = np.ones(length, np.int64)
    for span in spans:
        steps[span.start + 2 : span.stop - 1] = 0
    return steps.cumsum()[None] - 1


def grid_positions(spans: list[MediaSpan], length: int, per_second: float | None) -> np.ndarray:
    """M-RoPE's time, row and column. Text continues from the largest position so far.

    Adjacent items of a video share an origin. Time advances by `per_second`, or by 1 an item.
    """
    positions = np.empty((3, length), np.int64)
    done = next_position = origin = index = 0
    for span in spans:
        if span.seconds and span.start == done:
            index += 1
        else:
            origin, index = next_position + span.start - done, 0
            positions[:, done : span.start] = np.arange(next_position, origin)
        time = _video_time(index, span.seconds, per_second) if index and per_second else index
        positions[0, span.start : span.stop] = origin + time
        positions[1:, span.start : span.stop] = origin + np.indices(span.grid).reshape(2, -1)
        done, next_position = span.stop, origin + max(time + 1, *span.grid)
    positions[:, done:] = np.arange(next_position, next_position + length - done)
    return positions


def _video_time(index: int, seconds: float, per_second: float) -> int:
    # In float32 and in this order, as in training: rounding matters when a time is nearly whole.
    return int(np.float32(seconds / index) * np.float32(per_second) * np.float32(index))
