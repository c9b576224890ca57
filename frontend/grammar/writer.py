"""Writes the llguidance grammar that a request's format and tools call for."""

import asyncio
from typing import Any

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from ..errors import InvalidValue
from ..params.structured import Schema, Structure
from ..params.tool_choice import Function, ToolUse
from ..text.reasoning import CALL, END_CALL, Reasoning
from ..text.tokenizer import END_THINK, THINK, Tokenizer
from .checker import GrammarChecker

MAX_GRAMMAR_BYTES = 1 << 20  # one goes to the workers with every choice
# Enough to indent. With no bound, a model that wants to say something else writes spaces for ever.
JSON_WHITESPACE = r" |\n[ \t]{0,32}"
ANY_TEXT = "TEXT: /(?s:.*)/"
NO_ARGUMENTS: Schema = {"additionalProperties": False}

# Named grammars that refer to one another as @name. The first is called "reply", and is the root.
Parts = list[dict[str, Any]]


class GrammarWriter:
    def __init__(self, tokenizer: Tokenizer, checker: GrammarChecker) -> None:
        self._tokenizer = tokenizer
        self._checker = checker

    async def write(self, structure: Structure | None, tools: ToolUse) -> str | None:
        """A grammar that is known to compile; None if the answer is free."""
        if tools.required:
            structure = None
        elif not structure and not tools.strict:
            return None
        if structure:
            grammar = await self._checked(structure, ToolUse(), structure.param)
            if not tools.functions:
                return grammar
        return await self._checked(structure, tools, "tools")

    def after_reasoning(self, grammar: str, reasoning: Reasoning) -> str:
        """Leaves the model's reasoning free, and binds what follows it."""
        if reasoning is Reasoning.NEVER:
            return grammar
        thought = "thought /\\n{1,2}/?"
        if reasoning is Reasoning.POSSIBLE:
            thought = f"({self._marker(THINK)} {thought})?"
        rules = [f"start: {thought} @reply", *self._text_through("thought", END_THINK), ANY_TEXT]
        parts = msgspec.json.decode(grammar, type=dict[str, list[msgspec.Raw]])["grammars"]
        return _encode([_lark("reasoned", *rules), *parts]).decode()

    async def _checked(self, structure: Structure | None, tools: ToolUse, param: str) -> str:
        def build() -> bytes:
            if tools.functions or not structure:
                return _encode(self._calls(tools, structure))
            return _encode([_structured("reply", structure)])

        try:
            grammar = await asyncio.to_thread(build)
            _check_size(len(grammar))
        except (ValueError, TypeError, RecursionError, msgspec.MsgspecError) as error:
            raise InvalidValue(f"{param} cannot be enforced: {error}", param) from None
        if problem := await self._checker.find_problem(grammar):
            raise InvalidValue(f"{param} cannot be enforced: {problem}", param)
        return grammar.decode()

    def _calls(self, tools: ToolUse, otherwise: Structure | None) -> Parts:
        parts = [_arguments(f"f{i}", function) for i, function in enumerate(tools.functions)]
        bodies = (
            _quoted(f'{_quoted(function["name"])}, "arguments": ') + f" @f{i}"
            for i, function in enumerate(tools.functions)
        )
        start, end = self._marker(CALL), self._marker(END_CALL)
        calls = f'{start} call ("\\n" {start} call)*' if tools.parallel else f"{start} call"
        if tools.required:
            rules = [f"start: {calls}"]
        elif otherwise:
            rules = [f"start: @answer | {calls}"]
            parts.append(_structured("answer", otherwise))
        else:
            rules = ["start: (lead call)* TEXT?", *self._text_through("lead", CALL), ANY_TEXT]
        rules.append(f'call: "\\n{{\\"name\\": " ({" | ".join(bodies)}) "}}\\n" {end}')
        return [_lark("reply", *rules), *parts]

    def _marker(self, text: str) -> str:
        token = self._tokenizer.token_id(text)
        return _quoted(text) if token is None else f"<[{token}]>"

    def _text_through(self, name: str, marker: str) -> list[str]:
        """Rules for any text up to the first `marker`, as a token or, for the parser, spelled."""
        spelled = f"{name}_spelled[lazy]: TEXT {_quoted(marker)}"
        if self._tokenizer.token_id(marker) is None:
            return [f"{name}: {name}_spelled", spelled]
        return [f"{name}: {name}_spelled | TEXT? {self._marker(marker)}", spelled]


def _structured(name: str, structure: Structure) -> dict[str, Any]:
    definition = structure.definition
    match structure.kind:
        case "json":
            as_text = isinstance(definition, str)
            return _json(
                name, msgspec.json.decode(definition, type=Schema) if as_text else definition
            )
        case "regex":
            return _lark(name, f"start: /{regex_to_lark(f'(?:{definition})')}/")
        case "choice":
            return _lark(name, "start: CHOICE", f"CHOICE: {' | '.join(map(_quoted, definition))}")
        case "grammar":
            _check_size(len(definition))  # before the slow conversion
            try:
                return _lark(name, any_to_lark(definition))
            except Exception as error:  # the converter raises plain Exceptions
                raise ValueError(f"it is neither Lark nor GBNF. {error}"[:500]) from None


def _arguments(name: str, function: Function) -> dict[str, Any]:
    """Unless a tool is strict, keywords that cannot be enforced are passed over."""
    schema = {"type": "object"} | (function.get("parameters") or NO_ARGUMENTS)
    if schema["type"] != "object":
        raise ValueError(f'the parameters of {function["name"]!r} must have the type "object".')
    return _json(name, schema, lenient=not function.get("strict"))


def _json(name: str, schema: Schema, lenient: bool = False) -> dict[str, Any]:
    options = {"whitespace_pattern": JSON_WHITESPACE, "lenient": lenient}
    options.update(schema.get("x-guidance") or {})
    return {"name": name, "json_schema": schema | {"x-guidance": options}}


def _lark(name: str, *rules: str) -> dict[str, Any]:
    return {"name": name, "lark_grammar": "\n".join(rules)}


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()


def _encode(parts: list[Any]) -> bytes:
    return msgspec.json.encode({"grammars": parts})


def _check_size(size: int) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise ValueError(
            f"it takes {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}. Shorten it."
        )
