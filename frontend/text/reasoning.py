"""The streaming parser that separates <think> reasoning from an answer's content.

The result never depends on how the text is chunked, and only whitespace around tags is dropped.
"""

from enum import Enum, auto

from .tags import THINK_TAGS, ReasoningTags, hold_back_partial_tag


class Reasoning(Enum):
    """Where an answer stands with respect to its reasoning block."""

    NEVER = auto()  # all further text is content
    POSSIBLE = auto()  # the answer may begin with <think>
    OPEN = auto()  # inside <think>, which the prompt may have opened
    ENDED = auto()  # after </think>, and before any content

    @classmethod
    def after(cls, prompt_opens_it: bool, model_reasons: bool) -> "Reasoning":
        return cls.OPEN if prompt_opens_it else cls.POSSIBLE if model_reasons else cls.NEVER


class ReasoningParser:
    def __init__(self, state: Reasoning, tags: ReasoningTags = THINK_TAGS) -> None:
        self.has_opened = state is Reasoning.OPEN
        self._state = state
        self._start, self._end = tags.start + tags.label, tags.end
        self._held = ""
        self._has_emitted_reasoning = False

    @property
    def is_past_reasoning(self) -> bool:
        return self._state in (Reasoning.ENDED, Reasoning.NEVER)

    def push(self, text: str) -> tuple[str, str]:
        """The reasoning and the content that are safe to emit. A possible tag is held back."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state is Reasoning.POSSIBLE:
            opening = text.lstrip()
            if opening.startswith(self._start):
                self._state, text = Reasoning.OPEN, opening.removeprefix(self._start)
                self.has_opened = True
            elif self._start.startswith(opening):
                self._held, text = text, ""
            else:
                self._state = Reasoning.NEVER
        if self._state is Reasoning.OPEN:
            reasoning, end, text = text.partition(self._end)
            if end:
                self._state, reasoning = Reasoning.ENDED, reasoning.rstrip()
            else:
                reasoning, self._held = hold_back_partial_tag(reasoning, self._end)
        if self._state is Reasoning.ENDED and (text := text.lstrip("\n")):
            self._state = Reasoning.NEVER
        return self._lstrip_first(reasoning), text

    def finish(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (self._lstrip_first(held), "") if self._state is Reasoning.OPEN else ("", held)

    def _lstrip_first(self, reasoning: str) -> str:
        if not self._has_emitted_reasoning:
            reasoning = reasoning.lstrip()
            self._has_emitted_reasoning = bool(reasoning)
        return reasoning
