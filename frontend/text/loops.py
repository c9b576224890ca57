"""Notices an answer that has begun to repeat itself, as models do on hard pages."""

from dataclasses import dataclass

import numpy as np

from ..errors import InvalidValue
from ..params.sampling import RepetitionDetection


@dataclass(frozen=True)
class LoopRule:
    """The defaults let a table's empty rows and a line of dots through."""

    min_size: int = 1  # of the pattern, in tokens
    max_size: int = 512
    min_count: int = 4
    min_tokens: int = 512  # in all of its repeats together

    @classmethod
    def read(cls, given: bool | RepetitionDetection | None) -> "LoopRule | None":
        if isinstance(given, bool) or given is None:
            return cls() if given else None
        if not any(given.values()):
            return None
        sizes = given.get("min_pattern_size") or 1, given.get("max_pattern_size", 0)
        rule = cls(*sizes, given.get("min_count", 0), min_tokens=0)
        if rule.min_size > rule.max_size or rule.min_count < 2:
            raise InvalidValue(
                "repetition_detection needs a min_count of at least 2, and a max_pattern_size of "
                "at least 1 and min_pattern_size. Or set it to true.",
                "repetition_detection",
            )
        return rule


class LoopDetector:
    """For each pattern size, counts the latest tokens that equal the token that far back."""

    def __init__(self, rule: LoopRule) -> None:
        sizes = np.arange(rule.min_size, rule.max_size + 1)
        self._enough = np.maximum(sizes * rule.min_count, rule.min_tokens) - sizes
        self._matches = np.zeros_like(sizes)
        self._recent = np.full(rule.max_size, -1, np.int32)  # the latest first

    def push(self, token: int) -> bool:
        """Whether the answer now ends in a loop."""
        self._matches += 1
        self._matches *= self._recent[-len(self._matches) :] == token
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._matches >= self._enough).any())
