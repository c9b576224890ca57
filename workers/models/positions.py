"""A sequence's RoPE positions, computed from its media spans for the tokens of each step."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...engine.protocol import MediaSpan


class _PlacedSpan(NamedTuple):
    span: MediaSpan
    locate: Callable[[np.ndarray], np.ndarray]  # from indices within the span to their positions
    next_position: int  # of the text after it


class Positions:
    """Text counts on from the span before it, so this is as small for any length of sequence."""

    def __init__(self, placed: Sequence[_PlacedSpan] = (), axes: int = 1) -> None:
        self._placed = placed
        self._axes = axes
        self._stops = [each.span.stop for each in placed]
        # Position minus index, for the text that follows each number of spans.
        self._shifts = [0, *(each.next_position - each.span.stop for each in placed)]

    @property
    def final_shift(self) -> int:
        """Position minus index, after the last span."""
        return self._shifts[-1]

    def between(self, start: int, stop: int) -> np.ndarray:
        """[axes, tokens], or [1, tokens] after the last span, where all axes are equal."""
        passed = bisect_right(self._stops, start)
        shift = self._shifts[passed]
        text = np.arange(start + shift, stop + shift)[None]
        if passed == len(self._placed):
            return text
        positions = text.repeat(self._axes, 0)
        for span, locate, next_position in self._placed[passed:]:
            if span.start >= stop:
                break
            rows = span.rows_within(start, stop)
            first = span.start + rows.start - start
            positions[:, first : first + len(rows)] = locate(np.arange(rows.start, rows.stop))
            positions[:, first + len(rows) :] = next_position + np.arange(stop - span.stop)
        return positions


def consecutive_positions(spans: list[MediaSpan]) -> Positions:
    return Positions()


def collapsed_positions(spans: list[MediaSpan]) -> Positions:
    """For CogVLM2: all tokens between an image's begin and end markers share one position."""
    placed, done, next_position = [], 0, 0
    for span in spans:
        origin = next_position + span.start - done
        done, next_position = span.stop, origin + 3
        placed.append(_PlacedSpan(span, partial(_collapse, span, origin), next_position))
    return Positions(placed)


def grid_positions(spans: list[MediaSpan], per_second: float | None) -> Positions:
    """M-RoPE's time, row and column. Text continues from the largest position so far.

    Adjacent items of a video share an origin. Time advances by `per_second`, or by 1 an item.
    """
    placed = []
    done = next_position = origin = index = 0
    for span in spans:
        if span.seconds and span.start == done:
            index += 1
        else:
            origin, index = next_position + span.start - done, 0
        time = _video_time(index, span.seconds, per_second) if index and per_second else index
        done, next_position = span.stop, origin + max(time + 1, *span.grid)
        placed.append(_PlacedSpan(span, partial(_on_grid, span, origin, time), next_position))
    return Positions(placed, axes=3)


def _collapse(span: MediaSpan, origin: int, indices: np.ndarray) -> np.ndarray:
    return origin + indices.clip(max=1) + (indices == span.length - 1)


def _on_grid(span: MediaSpan, origin: int, time: int, indices: np.ndarray) -> np.ndarray:
    return origin + np.stack([np.full_like(indices, time), *np.divmod(indices, span.grid[1])])


def _video_time(index: int, seconds: float, per_second: float) -> int:
    # In float32 and in this order, as in training: rounding matters when a time is nearly whole.
    return int(np.float32(seconds / index) * np.float32(per_second) * np.float32(index))
