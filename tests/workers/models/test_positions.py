"""RoPE positions for any range of a sequence. test_families.py compares them with transformers."""

from functools import partial
from itertools import combinations

import numpy as np
import pytest

from vergence.engine.protocol import MediaSpan
from vergence.workers.models.positions import collapsed_positions, grid_positions

# An image, a token of text, and two adjacent items of a video.
SPANS = [
    MediaSpan(b"", 1, 6, (2, 3)),
    MediaSpan(b"", 8, 4, (4, 1)),
    MediaSpan(b"", 12, 4, (4, 1), seconds=2.5),
]
GRID = [
    [0, 1, 1, 1, 1, 1, 1, 4, 5, 5, 5, 5, 10, 10, 10, 10, 11, 12],
    [0, 1, 1, 1, 2, 2, 2, 4, 5, 6, 7, 8, 5, 6, 7, 8, 11, 12],
    [0, 1, 2, 3, 1, 2, 3, 4, 5, 5, 5, 5, 5, 5, 5, 5, 11, 12],
]
COLLAPSED = [[0, 1, 2, 2, 2, 2, 3, 4, 5, 6, 6, 7, 8, 9, 9, 10, 11, 12]]


@pytest.mark.parametrize(
    ("place", "expected"),
    [(partial(grid_positions, per_second=2), GRID), (collapsed_positions, COLLAPSED)],
)
def test_every_range_has_its_positions(place, expected):
    positions, expected = place(SPANS), np.array(expected)
    for start, stop in combinations(range(19), 2):
        assert (positions.between(start, stop) == expected[:, start:stop]).all()
    assert positions.between(2**40, 2**40 + 1) == 2**40 - 5  # no table could reach so far
