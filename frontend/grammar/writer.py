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
from ..text.tokenizer import Tokenizer
from ..threads import input_deadline
from ..tool_formats.base import ToolFormat
from ..tool_formats.hermes import HERMES
from .checker import GrammarChecker
from .rules import (
    ANY_TEXT,
    ROOT,
    Subgrammar,
    TagRules,
    is_lenient,
    json_grammar,
    lark_grammar,
    quoted,
)
from .schemas import find_too_wide, relax

MAX_GRAMMAR_BYTES = 1 << 20
NOT_STRICT = 'To enforce only what can be, set "strict": false.'
LENIENT = 'To enforce only what can be, put "x-guidance": {"lenient": true} in the schema.'


class GrammarWriter:
    def __init__(
        self, tokenizer: Tokenizer, checker: GrammarChecker, tool_format: ToolFormat = HERMES
    ) -> None:
        self._tags = TagRules(tokenizer.token_id)
        self._reasoning_tags = tokenizer.reasoning_tags
        self._checker = checker
        self._tool_format = tool_format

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
        tags, thought = self._reasoning_tags, "thought /\\n{1,2}/?"
        if reasoning is Reasoning.POSSIBLE:
            label = quoted(tags.label) if tags.label else ""
            thought = f"({self._tags.tag(tags.start)} {label} {thought})?"
        rules = [
            f"start: {thought} @{ROOT}",
            *self._tags.text_through("thought", tags.end),
            ANY_TEXT,
        ]
        subgrammars = msgspec.json.decode(grammar, type=dict[str, list[msgspec.Raw]])["grammars"]
        return _encode([lark_grammar("reasoned", *rules), *subgrammars]).decode()

    async def _build_and_check(
        self, structure: Structure | None, tools: ToolUse, param: str
    ) -> str:
        def build() -> list[Subgrammar]:
            if tools.functions or not structure:
                answer = _structure_grammar("answer", structure) if structure else None
                return self._tool_format.grammar(tools, answer, self._tags)
            return [_structure_grammar(ROOT, structure)]

        try:
            subgrammars = await asyncio.to_thread(build)
            grammar, problem = await self._check(subgrammars)
            if problem and (lenient := list(filter(is_lenient, subgrammars))):
                await self._relax(lenient)
                grammar, problem = await self._check(subgrammars)
        except (ValueError, TypeError, RecursionError, msgspec.MsgspecError) as error:
            raise InvalidValue(f"{param} cannot be enforced: {error}", param) from None
        if not problem:
            return grammar
        if any("json_schema" in each and not is_lenient(each) for each in subgrammars):
            has_strict = param.startswith(("tools", "response_format"))
            problem += "\n" + (NOT_STRICT if has_strict else LENIENT)
        raise InvalidValue(f"{param} cannot be enforced: {problem}", param)

    async def _check(self, subgrammars: list[Subgrammar]) -> tuple[str, str]:
        """The grammar's text, and why a worker could not use it; empty if it can."""
        grammar = await asyncio.to_thread(_encode, subgrammars)
        _check_size(len(grammar))
        schemas = [each["json_schema"] for each in subgrammars if "json_schema" in each]
        problem = await self._checker.find_problem(grammar)
        return grammar.decode(), problem or await asyncio.to_thread(find_too_wide, schemas)

    async def _relax(self, subgrammars: list[Subgrammar]) -> None:
        async def compiles(schema: Schema) -> bool:
            grammar = _encode([json_grammar(ROOT, schema, lenient=True)])
            return not await self._checker.find_problem(grammar)

        async with input_deadline():
            schemas = await relax([each["json_schema"] for each in subgrammars], compiles)
        for subgrammar, schema in zip(subgrammars, schemas, strict=True):
            subgrammar["json_schema"] = schema


def _structure_grammar(name: str, structure: Structure) -> Subgrammar:
    definition = structure.definition
    match structure.kind:
        case "json":
            if isinstance(definition, str):
                definition = msgspec.json.decode(definition, type=Schema)
            return json_grammar(name, definition, structure.lenient)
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
