"""Llama 3's tool format. A call is {"name": ..., "parameters": {...}}, with no tag around it."""

from dataclasses import dataclass
from typing import Self

from ..grammar.rules import TagRules
from ..params.tool_choice import Function
from .base import Call, CallRules, ToolFormat
from .json_calls import between_quotes, name_and_arguments, preview_json_call, read_json_call

PYTHON_TAG = "<|python_tag|>"


@dataclass
class Llama3(ToolFormat):
    other_starts: tuple[str, ...] = (PYTHON_TAG, '{"type": "function"')

    start, end = '{"name"', "}"
    tags = (PYTHON_TAG,)
    separator = None  # its chat template refuses a turn with two calls
    mark = PYTHON_TAG

    def for_tools(self, functions: list[Function]) -> Self:
        # The grammar takes {"type" for free text, so it must not get a strict tool called.
        strict = any(function.get("strict") for function in functions)
        return type(self)((PYTHON_TAG,)) if strict else self

    def is_unfinished(self, text: str) -> bool:
        pieces = between_quotes(text)
        structure = "".join(pieces[::2])
        return len(pieces) % 2 == 0 or structure.count("{") - structure.count("}") > 1

    def read(self, block: str) -> Call:
        return read_json_call(block.removeprefix(PYTHON_TAG), "parameters")

    def preview(self, begun: str) -> Call | None:
        return preview_json_call(begun, "parameters")

    def call_rules(self, functions: list[Function], tags: TagRules) -> CallRules:
        body, subgrammars = name_and_arguments(functions, "parameters")
        return CallRules([f'call: ": " {body} "}}"'], subgrammars)
