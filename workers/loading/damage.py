"""Spots weights that a failed download or copy left as zeros, and weights that are not finite.

Only a sample of rows is read. Sound checkpoints have zeros too, but in whole rows or columns, or in
a lone matrix. A hole in a file knows no such bounds: it begins or ends inside a row, or swallows
one matrix after another.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise

from torch import Tensor

SAMPLE_EVERY_BYTES = 1 << 20  # downloaders write pieces of at least this size
MIN_SAMPLED_ROWS = 32
MIN_TORN_VALUES = 8
MAX_BLANK_MATRICES = 2  # next to each other, as a zero matrix and its zero points may be


def find_damage(tensors: Mapping[str, Tensor], report_progress: Callable[[], None]) -> str | None:
    """Describes the first sign of damage in the memory-mapped tensors of one file."""
    blank: list[str] = []
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        if not tensor.numel():
            continue
        rows = tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(1, -1)
        step = max(min(SAMPLE_EVERY_BYTES // rows[0].nbytes, len(rows) // MIN_SAMPLED_ROWS), 1)
        picked = [*range(0, len(rows) - 1, step), len(rows) - 1]
        sample = rows[picked].float()
        peaks = sample.abs().amax(1)  # NaN if the row has one
        report_progress()
        if not peaks.isfinite().all():
            return f"{name} holds values that are not finite"
        is_zero = dict(zip(picked, (peaks == 0).tolist(), strict=True))
        for first, last in pairwise(picked):
            if is_zero[first] != is_zero[last] and _is_torn(rows[first : last + 1], sample):
                return f"{name} has a stretch of zeros that cuts through a row"
        if peaks.any():
            blank.clear()
        elif min(rows.shape) > 1:
            blank.append(name)
        if len(blank) > MAX_BLANK_MATRICES:
            return f"it holds only zeros from {blank[0]} to {name}, at least"
    return None


def _is_torn(rows: Tensor, sample: Tensor) -> bool:
    """Whether the zero rows at one end of `rows` reach into the first row that is not zero."""
    rows = rows.float()
    if rows[0].any():
        rows, sample = rows.flip(0, 1), sample.flip(1)
    row = rows[rows.any(1)][0]
    zeros = int(row.nonzero()[0])
    is_dense = row[zeros:].count_nonzero() > 0.9 * len(row[zeros:])  # unlike a pruned row
    is_padding = not sample[:, :zeros].any()
    return zeros >= MIN_TORN_VALUES and bool(is_dense) and not is_padding
