"""Builds the llguidance grammar for a request's structured output and tool choice."""

import asyncio
from typing import Any

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from ..errors import InvalidValue
from ..params.structured import Schema, Structure
from ..params.tool_choice import ToolUse
from ..text.reasoning import Reasoning
from ..text.tags import END_THINK, THINK
from ..text.tokenizer import Tokenizer
from ..tool_formats import hermes
from .checker import GrammarChecker
from .rules import ANY_TEXT, ROOT, Subgrammar, TagRules, json_grammar, lark_grammar, quoted

MAX_GRAMMAR_BYTES = 1 << 20


class GrammarWriter:
    def __init__(self, tokenizer: Tokenizer, checker: GrammarChecker) -> None:
        self._tags = TagRules(tokenizer.token_id)
        self._checker = checker

    async def write(self, structure: Structure | None, tools: ToolUse) -> str | None:
        """A grammar that is known to compile; None if the output is unconstrained."""
        if tools.required:
            structure = None
        elif not structure and not tools.strict:
            return None
        if structure:  # checked alone first, so that its errors name its own field
            grammar = await self._build_and_check(structure, ToolUse(), structure.param)
            if not tools.functions:
                return grammar
        return await self._build_and_check(structure, tools, "tools")

    def after_reasoning(self, grammar: str, reasoning: Reasoning) -> str:
        """Extends `grammar` to allow unconstrained reasoning before the constrained answer."""
        if reasoning is Reasoning.NEVER:
            return grammar
        thought = "thought /\\n{1,2}/?"
        if reasoning is Reasoning.POSSIBLE:
            thought = f"({self._tags.tag(THINK)} {thought})?"
        rules = [
            f"start: {thought} @{ROOT}",
            *self._tags.text_through("thought", END_THINK),
            ANY_TEXT,
        ]
        subgrammars = msgspec.json.decode(grammar, type=dict[str, list[msgspec.Raw]])["grammars"]
        return _encode([lark_grammar("reasoned", *rules), *subgrammars]).decode()

    async def _build_and_check(
        self, structure: Structure | None, tools: ToolUse, param: str
    ) -> str:
        def build() -> bytes:
            if tools.functions or not structure:
                answer = _structure_grammar("answer", structure) if structure else None
                return _encode(hermes.call_grammar(tools, answer, self._tags))
            return _encode([_structure_grammar(ROOT, structure)])

        try:
            grammar = await asyncio.to_thread(build)
            _check_size(len(grammar))
        except (ValueError, TypeError, RecursionError, msgspec.MsgspecError) as error:
            raise InvalidValue(f"{param} cannot be enforced: {error}", param) from None
        if problem := await self._checker.find_problem(grammar):
            raise InvalidValue(f"{param} cannot be enforced: {problem}", param)
        return grammar.decode()


def _structure_grammar(name: str, structure: Structure) -> Subgrammar:
    definition = structure.definition
    match structure.kind:
        case "json":
            if isinstance(definition, str):
                definition = msgspec.json.decode(definition, type=Schema)
            return json_grammar(name, definition)
        case "regex":
            return lark_grammar(name, f"start: /{regex_to_lark(f'(?:{definition})')}/")
        case "choice":
            choices = " | ".join(map(quoted, definition))
            return lark_grammar(name, "start: CHOICE", f"CHOICE: {choices}")
        case "grammar":
            _check_size(len(definition))  # before the slow conversion
            try:
                return lark_grammar(name, any_to_lark(definition))
            except Exception as error:  # the converter raises plain Exceptions
                raise ValueError(f"it is neither Lark nor GBNF. {error}"[:500]) from None


def _encode(subgrammars: list[Any]) -> bytes:
    return msgspec.json.encode({"grammars": subgrammars})


def _check_size(size: int) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise ValueError(
            f"it takes {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}. Shorten it."
        )
