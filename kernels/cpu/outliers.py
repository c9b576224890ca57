"""Finds the input channels of a layer that int8 would hurt most, from its weights alone.

A decoder's activations have a few channels that are far larger than the rest, which magnify the
rounding error of every weight that they multiply. Their columns of weights tend to look unusual.
"""

import torch
from torch import Tensor

from .native import CData, Launcher, Program, api, call, pointer


def find_outliers(launcher: Launcher, matrix: CData, depth: int) -> Tensor:
    """int32 [OUTLIERS], all different. `depth` is the count of inputs, padded to whole vectors."""
    stats = torch.zeros(api.STATS_PARTS, 3, depth, dtype=torch.float32)
    kernel = call(api.COLUMN_STATS, weight=matrix, stats=pointer(stats.data_ptr()), depth=depth)
    launcher.run(Program([kernel]))
    squares, max_squares, fourths = stats[..., : matrix.inputs].unbind(1)
    log_norms, total = squares.sum(0).log(), api.OUTLIERS
    criteria = [  # a score for each column, and how many columns it picks
        (max_squares.amax(0), total // 4),  # one huge weight, which creates such a channel
        (fourths.sum(0), total // 4),  # a few rows read it, while the others avoid it
        ((log_norms - log_norms.median()).abs(), total // 2),  # unusually small or large
    ]
    found: list[int] = []
    for scores, count in criteria:
        found += [i for i in scores.topk(total).indices.tolist() if i not in found][:count]
    return torch.tensor(found, dtype=torch.int32)
