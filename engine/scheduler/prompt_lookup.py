"""Prompt lookup (n-gram drafting): proposes what followed the last few tokens the time before."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# The token after a match of n is taken to be right with a probability of n / (n + misses), where
# `misses` is BASE_MISSES plus the request's recently rejected drafts.
BASE_MISSES = 2.0
MISS_DECAY = 0.98  # for each token since the rejection
SEPARATOR = chr(sys.maxunicode)  # no vocabulary is that large


class DraftToken(NamedTuple):
    token: int
    chance: float  # that it and all the draft tokens before it are accepted


class PromptLookup:
    """Searches one request's prediction and tokens, as one string, since str.rfind is fast."""

    def __init__(self, tokens: Sequence[int], prediction: Sequence[int] = ()) -> None:
        self.from_prediction = False  # where the last proposal came from
        self._tokens = tokens  # grows as the request does
        self._prediction = prediction
        self._text = ""
        self._misses = 0.0

    def propose(self) -> Iterator[DraftToken]:
        """Draft tokens in order: none if nothing matches, or else as many as the source has."""
        start = len(self._prediction) + 1  # of the request's own tokens in the text
        self._text = self._text or _as_text(self._prediction) + SEPARATOR
        fresh = self._tokens[len(self._text) - start :]
        self._text += _as_text(fresh)
        self._misses *= MISS_DECAY ** len(fresh)
        matched, source = self._longest_match()
        self.from_prediction = source < start
        period = len(self._text) - source
        most = len(self._prediction) - source if self.from_prediction else sys.maxsize
        chance = 1.0
        for ahead in range(most if matched else 0):
            chance *= (matched + ahead) / (matched + ahead + BASE_MISSES + self._misses)
            yield DraftToken(ord(self._text[source + ahead % period]), chance)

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


def _as_text(tokens: Sequence[int]) -> str:
    return str(array("i", tokens), f"utf-32-{sys.byteorder[0]}e", "surrogatepass")
