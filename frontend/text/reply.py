"""Turns one answer's tokens into content, reasoning and tool calls as they stream in."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..outputs import Delta
from ..params.tool_choice import ToolUse
from ..tool_formats.hermes import ToolCallParser
from .detokenizer import Detokenizer
from .reasoning import Reasoning, ReasoningParser
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class ReplyFormat:
    """How a request's output is parsed."""

    stop_strings: list[str]
    reasoning: Reasoning
    tools: ToolUse


class ReplyReader:
    """Chains the detokenizer, the reasoning parser and the tool call parser."""

    def __init__(
        self, tokenizer: Tokenizer, form: ReplyFormat, min_tokens: int, prompt: Sequence[int]
    ) -> None:
        self.reasoning_tokens = 0
        names = {function["name"] for function in form.tools.functions}
        self._detokenizer = Detokenizer(tokenizer, form.stop_strings, min_tokens, prompt)
        self._reasoning = ReasoningParser(form.reasoning)
        self._calls = ToolCallParser(names, form.tools.parallel)

    @property
    def stopped(self) -> bool:
        return self._detokenizer.stopped or self._calls.done

    @property
    def has_calls(self) -> bool:
        return self._calls.call_count > 0

    def push(self, token: int, delta: Delta) -> None:
        """Adds to `delta` whatever this token makes safe to emit."""
        reasoning, content = self._reasoning.push(self._detokenizer.push(token))
        self.reasoning_tokens += bool(reasoning)
        self._add(reasoning, content, delta)

    def finish(self, delta: Delta) -> None:
        """Adds to `delta` all that was held back."""
        self._add(*self._reasoning.push(self._detokenizer.finish()), delta)
        self._add(*self._reasoning.finish(), delta)
        text, calls = self._calls.finish()
        delta.text += text
        delta.tool_calls += calls

    def _add(self, reasoning: str, content: str, delta: Delta) -> None:
        text, calls = self._calls.push(content)
        delta.reasoning += reasoning
        delta.text += text
        delta.tool_calls += calls
