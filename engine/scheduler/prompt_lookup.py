"""Prompt lookup: guesses that a request goes on as it did where its last tokens came before."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# A match of n tokens goes on with a chance of n / (n + doubt). Each miss adds one to the doubt.
LEAST_DOUBT = 2.0
MISS_MEMORY = 0.98  # what is left of a miss after one more token


class Guess(NamedTuple):
    token: int
    chance: float  # that it and all the guesses before it are right


class Lookup:
    """Searches one request's tokens, as a string with a character for each."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # grows as the request does
        self._text = ""
        self._misses = 0.0

    def guesses(self) -> Iterator[Guess]:
        """The tokens that may come next. There are none, or there is no end to them."""
        fresh = self._tokens[len(self._text) :]
        self._text += "".join(map(chr, fresh))
        self._misses *= MISS_MEMORY ** len(fresh)
        matched, source = self._longest_match()
        chance, period = 1.0, len(self._text) - source
        for ahead in count() if matched else ():
            chance *= (matched + ahead) / (matched + ahead + LEAST_DOUBT + self._misses)
            yield Guess(self._tokens[source + ahead % period], chance)

    def missed(self) -> None:
        self._misses += 1

    def _longest_match(self) -> tuple[int, int]:
        """How many of the last tokens came before, and where they last ended. One scan in all."""
        text = self._text
        matched, end = 0, len(text) - 1
        for length in MATCH_LENGTHS:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, end = length, start + length
        return matched, end
