"""Picks reasoning and tool calls out of an answer's text, as it arrives.

The result never depends on where the text was cut, and only whitespace around markup is dropped.
"""

import re
import secrets
from collections.abc import Collection
from enum import Enum, auto

import msgspec

from ..outputs import ToolCall
from .tokenizer import END_THINK, THINK

CALL, END_CALL = "<tool_call>", "</tool_call>"

_ESCAPE = re.compile(r"\\.", re.DOTALL)


class Reasoning(Enum):
    NEVER = auto()
    POSSIBLE = auto()  # the answer may begin with <think>
    OPEN = auto()  # the prompt has written it
    ENDED = auto()  # and no content has followed yet

    @classmethod
    def after(cls, prompt_opens_it: bool, model_reasons: bool) -> "Reasoning":
        return cls.OPEN if prompt_opens_it else cls.POSSIBLE if model_reasons else cls.NEVER


class ReasoningParser:
    def __init__(self, state: Reasoning) -> None:
        self._state = state
        self._held = ""
        self._has_reasoned = False

    def push(self, text: str) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state is Reasoning.POSSIBLE:
            opening = text.lstrip()
            if opening.startswith(THINK):
                self._state, text = Reasoning.OPEN, opening.removeprefix(THINK)
            elif THINK.startswith(opening):
                self._held, text = text, ""
            else:
                self._state = Reasoning.NEVER
        if self._state is Reasoning.OPEN:
            reasoning, end, text = text.partition(END_THINK)
            if end:
                self._state, reasoning = Reasoning.ENDED, reasoning.rstrip()
            else:
                reasoning, self._held = _split_before(reasoning, END_THINK)
        if self._state is Reasoning.ENDED and (text := text.lstrip("\n")):
            self._state = Reasoning.NEVER
        return self._trimmed(reasoning), text

    def finish(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (self._trimmed(held), "") if self._state is Reasoning.OPEN else ("", held)

    def _trimmed(self, reasoning: str) -> str:
        if not self._has_reasoned:
            reasoning = reasoning.lstrip()
            self._has_reasoned = bool(reasoning)
        return reasoning


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b"{}")  # kept as written, so no number is rounded


class ToolCallParser:
    """Reads the Hermes form: <tool_call>{"name": ..., "arguments": {...}}</tool_call>.

    A call is held back until it is whole. One that is malformed, or that names no tool in `names`,
    stays content.
    """

    def __init__(self, names: Collection[str], parallel: bool) -> None:
        self.calls = 0
        self._names = names
        self._parallel = parallel
        self._held = ""
        self._searched = 0  # the characters of an open call in which its end does not begin

    @property
    def done(self) -> bool:
        """Whether the answer must end here, having made the one call that it may."""
        return self.calls > 0 and not self._parallel

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        """The content and the calls that are now certain."""
        if not self._names:
            return text, []
        self._held += text
        content, calls = "", []
        while not self.done:
            if not self._searched:
                if (start := self._held.find(CALL)) < 0:
                    certain, self._held = _split_before(self._held, CALL)
                    return content + certain, calls
                certain = self._held[:start].rstrip()
                content, self._held = content + certain, self._held[len(certain) :]
            if (end := self._find_end()) is None:
                break
            block, self._held, self._searched = self._held[:end], self._held[end:], 0
            if call := self._parse(block):
                calls.append(call)
            else:
                content += block
        return content, calls

    def finish(self) -> tuple[str, list[ToolCall]]:
        """Models often end the answer in place of the last closing tag."""
        held, self._held = self._held, ""
        if self.done or (self.calls and held.isspace()):
            return "", []
        call = self._parse(held) if self._searched else None
        return ("", [call]) if call else (held, [])

    def _find_end(self) -> int | None:
        """Just past the first closing tag that is not inside a JSON string."""
        while (start := self._held.find(END_CALL, self._searched)) >= 0:
            self._searched = start + len(END_CALL)
            if _ESCAPE.sub("", self._held[:start]).count('"') % 2 == 0:
                return self._searched
        self._searched = max(self._searched, len(self._held) - len(END_CALL) + 1, 1)
        return None

    def _parse(self, block: str) -> ToolCall | None:
        try:
            body = block.strip().removeprefix(CALL).removesuffix(END_CALL)
            call = msgspec.json.decode(body, type=_Call)
            arguments = bytes(call.arguments).decode()
            if arguments.startswith('"'):  # as OpenAI's API spells them
                arguments = msgspec.json.decode(arguments, type=str)
            msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, RecursionError):
            return None
        if call.name not in self._names:
            return None
        self.calls += 1
        return ToolCall(self.calls - 1, f"call_{secrets.token_hex(12)}", call.name, arguments)


def _split_before(text: str, marker: str) -> tuple[str, str]:
    """Cuts off the end that may yet turn out to be whitespace and then `marker`."""
    start = text.rfind(marker[0])
    if start < 0 or not marker.startswith(text[start:]):
        start = len(text)
    certain = text[:start].rstrip()
    return certain, text[len(certain) :]
