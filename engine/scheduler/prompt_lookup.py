"""Prompt lookup: drafts tokens by following two places, in the request and in its prediction.

An answer that reads a page switches between them: its words come from the prediction, while its
tags repeat earlier ones with other numbers. Every guess is checked against the answer, drafted or
not, so a request learns which place to trust, and when, without spending a step's compute on it.

Tokens are held as strings, since str.find is fast.
"""

import sys
from array import array
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from .hit_rates import Guess, HitRates

MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
LONGEST_MATCH = MATCH_LENGTHS[-1]
MAX_STEP_TOKENS = 33  # that one step can add to an answer


class DraftToken(NamedTuple):
    token: int
    chance: float  # that it and all the draft tokens before it are accepted


@dataclass(slots=True)
class OwnCursor:
    """A place in the request's own tokens. It keeps in step through a lone token that differs."""

    position: int = 0
    streak: int = 0  # matches in a row
    score: float = 0.0  # matches of late; below 1 it has lost its place

    def guesses(self, text: str) -> list[Guess]:
        if self.score < 1:
            return []
        level = self.streak.bit_length(), min(int(self.score).bit_length(), 4)
        prior = _chance_after(self.score) if self.streak else 0.3
        return [Guess(text[self.position], "own", level, prior)]

    def advance(self, text: str, token: str) -> None:
        if self.score >= 1 and text[self.position] == token:
            self.streak = min(self.streak + 1, LONGEST_MATCH)
            self.score = min(self.score + 1, LONGEST_MATCH)
        else:
            self.streak, self.score = 0, 0.8 * self.score if self.streak > 1 else 0
        self.position += 1

    def relocate(self, text: str) -> None:
        matched, end = _longest_match(text, text, len(text) - 1)
        if matched > self.score:
            self.position, self.streak, self.score = end, matched, matched


@dataclass(slots=True)
class PredictionCursor:
    """A place in the prediction. It waits while the answer writes something else, such as a tag."""

    prediction: str
    position: int = 0
    streak: int = 0

    SKIPPED = 3  # tokens that an answer may leave out or spell otherwise, and still be followed
    NEARBY = 64  # tokens, within which a short match is enough to move on
    TRUSTED_STREAK = 8

    def guesses(self) -> list[Guess]:
        ahead = self.prediction[self.position : self.position + 2]
        if self.streak and ahead:
            return [Guess(ahead[0], "copy", self.streak.bit_length(), _chance_after(self.streak))]
        # A tag may stand before the next token, or in place of it, if that is a line break.
        return list(map(Guess, ahead, ("resume", "skip"), (0, 0), (0.1, 0.1)))

    def advance(self, token: str) -> None:
        found = self.prediction.find(token, self.position, self.position + self.SKIPPED + 1)
        if found < 0:
            self.streak = 0
        else:
            self.streak = min(self.streak + 1, LONGEST_MATCH) if found == self.position else 1
            self.position = found + 1

    def relocate(self, text: str) -> None:
        """Finds its place in another column, or after a passage that the answer left out."""
        if self.streak >= self.TRUSTED_STREAK:
            return
        matched, end = _longest_match(text, self.prediction, len(self.prediction))
        if matched <= max(self.streak, 1):
            return
        onward = self.prediction.find(text[-matched:], max(self.position - matched, 0))
        end = onward + matched if onward >= 0 else end
        if matched > 2 or 0 <= end - self.position < self.NEARBY:
            self.position, self.streak = end, matched


class PromptLookup:
    def __init__(self, tokens: Sequence[int], prediction: Sequence[int] = ()) -> None:
        self._tokens = tokens  # grows as the request does
        self._prediction = prediction
        self._text = ""
        self._own, self._predicted = OwnCursor(), PredictionCursor("")
        self._rates = HitRates()
        self._from_prediction: set[int] = set()  # positions, in the last proposal

    def propose(self) -> Iterator[DraftToken]:
        """Draft tokens in order, for as long as either place has a guess."""
        self._catch_up()
        self._from_prediction.clear()
        start, previous, chance = len(self._text), self._text[-1], 1.0
        # The drafts are appended to it, so that a loop is followed past the end of the text.
        source = self._text[self._own.position : self._own.position + MAX_STEP_TOKENS]
        own = OwnCursor(0, self._own.streak, self._own.score)
        predicted = copy(self._predicted)
        for position in range(start, start + MAX_STEP_TOKENS):
            from_prediction = predicted.guesses()
            if not (guesses := own.guesses(source) + from_prediction):
                return
            rate, token = max((self._rates.chance(each, previous), each.token) for each in guesses)
            if any(each.token == token for each in from_prediction):
                self._from_prediction.add(position)
            yield DraftToken(ord(token), chance := chance * rate)
            source, previous = source + token, token
            own.advance(source, token)
            predicted.advance(token)

    def count_predicted(self, start: int, count: int) -> int:
        """How many of the last proposal's tokens at these positions were the prediction's."""
        return len(self._from_prediction.intersection(range(start, start + count)))

    def _catch_up(self) -> None:
        known, own, predicted = len(self._text), self._own, self._predicted
        if not known:
            predicted.prediction = _as_text(self._prediction)
        self._text = text = self._text + _as_text(self._tokens[known:])
        if not known or len(text) - known > MAX_STEP_TOKENS:  # a full batch asked for no drafts
            known, own.score, predicted.streak = len(text), 0, 0
        for index in range(known, len(text)):
            token = text[index]
            for guess in own.guesses(text) + predicted.guesses():
                self._rates.record(guess, text[index - 1], guess.token == token)
            own.advance(text, token)
            predicted.advance(token)
        own.relocate(text)
        predicted.relocate(text)


def _chance_after(matched: float) -> float:
    return (matched - 0.75) / (matched + 0.5)


def _longest_match(text: str, source: str, end: int) -> tuple[int, int]:
    """The length of the text's longest suffix that is in the source, and where it last ends."""
    matched = 0
    for length in MATCH_LENGTHS:
        if length > len(text) or (start := source.rfind(text[-length:], 0, end)) < 0:
            break
        matched, end = length, start + length
    return matched, end


def _as_text(tokens: Sequence[int]) -> str:
    return str(array("i", tokens), f"utf-32-{sys.byteorder[0]}e", "surrogatepass")
