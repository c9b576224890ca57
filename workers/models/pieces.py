"""Work that can pause, so that a large image is encoded a little in each step."""

import math
from collections.abc import Callable, Generator
from typing import TypeVar

from torch import Tensor

Result = TypeVar("Result")
# It yields the FLOPs of each piece as that is done, and returns its result. Ranks that share work
# all yield the FLOPs of the busiest, so that they pause together and their collectives match.
Pieces = Generator[float, None, Result]


def finish(pieces: Pieces[Result]) -> Result:
    while True:
        try:
            next(pieces)
        except StopIteration as end:
            return end.value


def row_ranges(rows: int, row_flops: float, piece_flops: float) -> list[slice]:
    """Splits the rows evenly, so that no range costs much more than `piece_flops`."""
    size = math.ceil(rows / max(math.ceil(rows * row_flops / piece_flops), 1))
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def map_rows(
    compute: Callable[[slice], Tensor], rows: int, row_flops: float, piece_flops: float
) -> Pieces[Tensor]:
    """The result for all the rows, from a function that takes any range of them."""
    first, *others = row_ranges(rows, row_flops, piece_flops)
    result = compute(first)
    if others:
        part, result = result, result.new_empty(rows, *result.shape[1:])
        result[first] = part
        del part
    yield first.stop * row_flops
    for each in others:
        result[each] = compute(each)
        yield (each.stop - each.start) * row_flops
    return result
