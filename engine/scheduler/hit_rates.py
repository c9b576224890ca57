"""How often one request's draft guesses have been right, by where they came from."""

from collections.abc import Hashable
from typing import NamedTuple

# For each key, how many tries the coarser estimate before it is worth.
PRIOR_WEIGHTS = (6.0, 1.5, 1.5)
DECAY = 0.98  # for each try
MAX_KEYS = 2048


class Guess(NamedTuple):
    token: str
    source: str
    level: Hashable  # how well that source has matched of late
    prior: float  # its chance in a request that has learnt nothing yet


class HitRates:
    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}  # hits and tries

    def chance(self, guess: Guess, previous: str) -> float:
        chance = guess.prior
        for key, weight in zip(_keys(guess, previous), PRIOR_WEIGHTS, strict=True):
            hits, tries = self._counts.get(key, (0, 0))
            chance = (hits + weight * chance) / (tries + weight)
        return chance

    def record(self, guess: Guess, previous: str, hit: bool) -> None:
        if len(self._counts) > MAX_KEYS:
            self._counts.clear()
        for key in _keys(guess, previous):
            hits, tries = self._counts.get(key, (0, 0))
            self._counts[key] = hits * DECAY + hit, tries * DECAY + 1


def _keys(guess: Guess, previous: str) -> tuple[Hashable, ...]:
    """From coarse to fine: a number after `<loc_` is never guessed, however long the match."""
    source = guess.source
    return (source, guess.level), (source, "is", guess.token), (source, "after", previous)
