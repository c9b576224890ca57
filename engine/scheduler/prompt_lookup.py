"""Prompt lookup (n-gram drafting): proposes what followed the last few tokens the time before."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# The token after a match of n is taken to be right with a probability of n / (n + misses), where
# `misses` is BASE_MISSES plus the request's recently rejected drafts.
BASE_MISSES = 2.0
MISS_DECAY = 0.98  # for each token since the rejection


class DraftToken(NamedTuple):
    token: int
    chance: float  # that it and all the draft tokens before it are accepted


class PromptLookup:
    """Searches one request's tokens. They are kept as a string, since str.rfind is fast."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # grows as the request does
        self._text = ""
        self._misses = 0.0

    def propose(self) -> Iterator[DraftToken]:
        """Draft tokens in order: none if nothing matches, or else an endless stream."""
        fresh = self._tokens[len(self._text) :]
        self._text += "".join(map(chr, fresh))
        self._misses *= MISS_DECAY ** len(fresh)
        matched, source = self._longest_match()
        chance, period = 1.0, len(self._text) - source
        for ahead in count() if matched else ():
            chance *= (matched + ahead) / (matched + ahead + BASE_MISSES + self._misses)
            yield DraftToken(self._tokens[source + ahead % period], chance)

    def record_rejection(self) -> None:
        self._misses += 1

    def _longest_match(self) -> tuple[int, int]:
        """The length of the longest suffix that occurred before, and where it last ended."""
        text = self._text
        matched, end = 0, len(text) - 1
        for length in MATCH_LENGTHS:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, end = length, start + length
        return matched, end
