"""The tool format of Qwen3.5 and later.

A call is <tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>, with
each tag on a line of its own. A string is written bare, so only the schema tells "7" from 7.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import msgspec

from ..grammar.rules import TagRules, parameters_of, quoted
from ..params.tool_choice import Function
from ..text.tags import without_partial_tag
from .base import Call, CallRules, ToolFormat
from .hermes import CALL, END_CALL
from .schemas import TYPE_NAMES, SchemaRules, branches, members

FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
# A value on lines of its own ends only at a closing tag that begins a line.
PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>(?:\n</parameter>|\n(.*?)\n</parameter>|(.*?)</parameter>)", re.DOTALL
)
BEGUN_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
BEGUN_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>(?=\n)")
END_VALUE = "\n</parameter>"
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the chat template has them

Types = frozenset[str]


@dataclass
class QwenXml(ToolFormat):
    types: Mapping[tuple[str, str], Types] = field(default_factory=dict)  # by function and key

    start, end = tags = CALL, END_CALL

    def for_tools(self, functions: list[Function]) -> Self:
        types: dict[tuple[str, str], Types] = {}
        shared: dict[Types, Types] = {}
        for function in functions:
            with suppress(ValueError, TypeError):  # a faulty schema leaves types to be guessed
                root = parameters_of(function)
                for key, schema, _ in (m for each in branches(root, root) for m in members(each)):
                    allowed = frozenset(each["type"] for each in branches(schema, root))
                    types[function["name"], key] = shared.setdefault(allowed, allowed)
        return type(self)(types)

    def is_unfinished(self, text: str) -> bool:
        return not text.rstrip().endswith("</function>") and (
            text.rfind("<parameter=") > text.rfind("</parameter>")
        )

    def read(self, block: str) -> Call:
        if not (function := FUNCTION.fullmatch(block.removeprefix(CALL).removesuffix(END_CALL))):
            raise ValueError("no function")
        name, body, at, arguments = function[1], function[2].rstrip(), 0, []
        while at < len(body):
            if not (parameter := PARAMETER.match(body, at)):
                raise ValueError("no parameter")
            key, text, at = parameter[1], parameter[2] or parameter[3] or "", parameter.end()
            arguments.append(f"{quoted(key)}: {_as_json(text, self.types.get((name, key)))}")
        return Call(name, f"{{{', '.join(arguments)}}}")

    def preview(self, begun: str) -> Call | None:
        if not (function := BEGUN_FUNCTION.match(begun, len(CALL))):
            return None
        name, at, arguments = function[1], function.end(), []
        while parameter := BEGUN_PARAMETER.match(begun, at):
            key, start = parameter[1], parameter.end()
            allowed = self.types.get((name, key))
            if (stop := begun.find(END_VALUE, start)) < 0:
                text = without_partial_tag(begun[start:], END_VALUE)[1:]
                if allowed and "string" in allowed and (len(allowed) == 1 or _is_prose(text)):
                    arguments.append(f"{quoted(key)}: {quoted(text)[:-1]}")
                break
            arguments.append(f"{quoted(key)}: {_as_json(begun[start + 1 : stop], allowed)}")
            at = stop + len(END_VALUE)
        return Call(name, "{" + ", ".join(arguments))

    def call_rules(self, functions: list[Function], tags: TagRules) -> CallRules:
        call, bodies = CallRules([], []), []
        for i, function in enumerate(functions):
            schema = SchemaRules(f"f{i}", function)
            choices = [
                " ".join(_parameter(schema, *member) for member in members(schema.enforce(each)))
                for each in schema.branches(schema.root)
            ]
            parameters = schema.rule(" | ".join(choice or '""' for choice in choices))
            bodies.append(f'{quoted(function["name"] + ">")} "\\n" {parameters}')
            call.rules += schema.rules
            call.subgrammars += schema.subgrammars
        closing = f'"</function>\\n" {tags.tag(END_CALL)}'
        call.rules.append(f'call: "\\n<function=" ({" | ".join(bodies)}) {closing}')
        return call


def _as_json(text: str, allowed: Types | None) -> str:
    """A value is a string, unless it reads as JSON of another type that its schema allows."""
    literal = PYTHON_WORDS.get(text.strip(), text.strip())
    with suppress(msgspec.DecodeError):
        kind = TYPE_NAMES[type(msgspec.json.decode(literal))]
        kinds = {kind, "number"} if kind == "integer" else {kind}
        if kind != "string" and (not allowed or kinds & allowed or "string" not in allowed):
            return literal
    return quoted(text)


def _is_prose(begun: str) -> bool:
    """Whether it is a string however it goes on: no literal is as long and starts with a letter."""
    return (text := begun.strip())[:1].isalpha() and len(text) > len("false")


def _parameter(rules: SchemaRules, key: str, schema: object, required: bool) -> str:
    choices = rules.branches(schema)
    texts = [rules.text(each, END_VALUE) for each in choices if each["type"] == "string"]
    others = [each for each in choices if each["type"] != "string"]
    values = [f"{rules.json({'anyOf': others})} {quoted(END_VALUE)}"] if others else []
    if texts:
        values.append(rules.rule(f"({' | '.join(texts)}) {quoted(END_VALUE)}", "[lazy]"))
    opening = quoted(f"<parameter={key}>\n")
    return f'({opening} ({" | ".join(values)}) "\\n")' + "?" * (not required)
