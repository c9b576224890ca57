"""What a tool format must say about itself, and the grammar that puts its calls in an answer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from ..grammar.rules import ANY_TEXT, ROOT, Subgrammar, TagRules, lark_grammar, quoted
from ..params.tool_choice import Function, ToolUse


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object


@dataclass
class CallRules:
    """Lark for all that follows a call's opening tag. It defines the rule `call`."""

    rules: list[str]
    subgrammars: list[Subgrammar]


class ToolFormat(ABC):
    start: str
    end: str
    other_starts: tuple[str, ...] = ()  # that the parser takes too
    tags: tuple[str, ...]  # the tokens that the parser must see, even if they are special
    separator: str | None = "\n"  # between calls; None if the model makes one at a time
    mark = ""  # goes before `start` where that alone could begin a JSON answer

    def for_tools(self, functions: list[Function]) -> Self:
        """The format with what it must know of these tools to read calls. That stays small."""
        return self

    @abstractmethod
    def is_unfinished(self, text: str) -> bool:
        """Whether an `end` that follows this beginning of a call is only part of a value."""

    @abstractmethod
    def read(self, block: str) -> Call:
        """`block` may lack its `end`. Raises ValueError or RecursionError if it is malformed."""

    @abstractmethod
    def preview(self, begun: str) -> Call | None:
        """A call that has not ended, with as much of its arguments' JSON as is certain.

        That never has the closing brace, so a call that fails later cannot be run by mistake.
        """

    @abstractmethod
    def call_rules(self, functions: list[Function], tags: TagRules) -> CallRules: ...

    def grammar(
        self, tools: ToolUse, answer: Subgrammar | None, tags: TagRules
    ) -> list[Subgrammar]:
        """A grammar in which every call is valid for one of `tools.functions`.

        Unless a call is required, the output may instead match `answer` or, if there is none, be
        any text with calls in it.
        """
        call = self.call_rules(tools.functions, tags)
        calls = first = f"{tags.tag(self.start)} call"
        if tools.parallel and self.separator is not None:
            calls += f" ({quoted(self.separator) if self.separator else ''} {first})*"
        if tools.required:
            rules = [f"start: {calls}"]
        elif answer:
            mark = tags.tag(self.mark) if self.mark else ""
            rules = [f"start: @{answer['name']} | {mark} {calls}"]
            call.subgrammars.append(answer)
        else:
            rules = ["start: (lead call)* TEXT?", *tags.text_through("lead", self.start), ANY_TEXT]
        return [lark_grammar(ROOT, *rules, *call.rules), *call.subgrammars]
