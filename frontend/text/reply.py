"""Turns one answer's tokens into content, reasoning and tool calls as they stream in."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..outputs import Delta
from ..params.tool_choice import ToolUse
from ..tool_formats.base import ToolFormat
from ..tool_formats.hermes import HERMES
from ..tool_formats.parser import ToolCallParser
from .detokenizer import Detokenizer
from .loops import LoopDetector, LoopRule
from .reasoning import Reasoning, ReasoningParser
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class ReplyFormat:
    """How a request's output is parsed."""

    stop_strings: list[str]
    reasoning: Reasoning
    tools: ToolUse
    kept_stops: Sequence[str] = ()  # those of `stop_strings` that stay in the text
    keep_stop_token: bool = False
    hidden_ids: frozenset[int] | None = None  # tokens left out; by default all special ones
    keep_reasoning: bool = True
    return_token_ids: bool = False
    loop_rule: LoopRule | None = None
    tool_format: ToolFormat = HERMES
    previews_calls: bool = False


class ReplyReader:
    """Chains the detokenizer, the reasoning parser and the tool call parser."""

    def __init__(
        self, tokenizer: Tokenizer, form: ReplyFormat, min_tokens: int, prompt: Sequence[int]
    ) -> None:
        self.reasoning_tokens = 0  # those up to and including </think>
        self.stopped = False  # by a stop string, or by its one allowed tool call
        self.looping = False
        self._form = form
        self._loops = form.loop_rule and LoopDetector(form.loop_rule)
        self._min_tokens_left = min_tokens
        names = {function["name"] for function in form.tools.functions}
        self._detokenizer = Detokenizer(
            tokenizer, form.stop_strings, min_tokens, prompt, form.kept_stops, form.hidden_ids
        )
        self._reasoning = ReasoningParser(form.reasoning, tokenizer.reasoning_tags)
        self._calls = ToolCallParser(names, form.tools.parallel, form.tool_format)
        self._counting = not self._reasoning.is_past_reasoning
        self._counted = 0
        self._end_think = tokenizer.token_id(tokenizer.reasoning_tags.end)
        self._plain = form.reasoning is Reasoning.NEVER and not names  # there is nothing to parse

    @property
    def has_calls(self) -> bool:
        return self._calls.call_count > 0

    def push(self, token: int, delta: Delta) -> None:
        """Adds to `delta` whatever this token makes safe to emit."""
        if self._loops:
            self._min_tokens_left -= 1
            self.looping = self._loops.push(token) and self._min_tokens_left <= 0
        text = self._detokenizer.push(token)
        if self._plain:
            delta.text += text
            self.stopped = self._detokenizer.stopped
            return
        self._add(*self._reasoning.push(text), delta)
        self.stopped = self._detokenizer.stopped or self._calls.done
        if self._counting:
            self._count_reasoning(token)

    def push_stop_token(self, token: int, delta: Delta) -> None:
        """The same for the token that ends the answer, which is usually no part of its text."""
        if self._form.keep_stop_token:
            self.push(token, delta)
        else:
            self._detokenizer.end_at(token)

    def preview(self, delta: Delta) -> None:
        if self._form.previews_calls:
            delta.open_call = self._calls.open_call()

    def finish(self, delta: Delta) -> None:
        """Adds to `delta` all that was held back."""
        self._add(*self._reasoning.push(self._detokenizer.finish()), delta)
        self._add(*self._reasoning.finish(), delta)
        text, calls = self._calls.finish()
        delta.text += text
        delta.tool_calls += calls
        delta.stop_string = self._detokenizer.stop_string
        self.stopped |= self._calls.done

    def _count_reasoning(self, token: int) -> None:
        self._counted += 1  # a <think> that is spelled out is known only at its last token
        if self._reasoning.has_opened:
            self.reasoning_tokens = self._counted
        # The id is checked too, since a possible stop string may keep the tag from the parser.
        self._counting = not self._reasoning.is_past_reasoning and token != self._end_think

    def _add(self, reasoning: str, content: str, delta: Delta) -> None:
        text, calls = self._calls.push(content)
        if self._form.keep_reasoning:
            delta.reasoning += reasoning
        delta.text += text
        delta.tool_calls += calls
