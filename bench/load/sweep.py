"""The search for the highest rate at which a server meets its latency goals."""

import math
from collections.abc import Awaitable, Callable

from msgspec import Struct

from .samples import Summary

MAX_TRIALS = 14
PRECISION = 1.1  # the lowest rate that failed, over the highest that passed
MAX_SLOWDOWN = 32  # from the first rate; a trial takes longer the lower its rate


class Bracket(Struct, frozen=True):
    highest_passed: float | None = None
    lowest_failed: float | None = None


async def sweep(
    trial: Callable[[float], Awaitable[Summary]],
    first_rate: float,
    top_rate: float,
    attainment: float,
) -> Bracket:
    """Doubles or halves the rate until one passes and one fails, and then bisects."""
    passed = failed = None
    rate = first_rate
    for _ in range(MAX_TRIALS):
        summary = await trial(rate)
        if summary.good_share >= attainment:
            passed = rate
        else:
            failed = rate
        if passed and failed:
            if failed <= passed * PRECISION:
                break
            rate = float(f"{math.sqrt(passed * failed):.3g}")
        elif passed:
            rate *= 2
            if rate > top_rate:
                break
        else:
            rate /= 2
            # A lower rate cannot help if requests already ran one at a time.
            if summary.most_in_flight <= 1 or summary.hung or rate < first_rate / MAX_SLOWDOWN:
                break
    return Bracket(passed, failed)
