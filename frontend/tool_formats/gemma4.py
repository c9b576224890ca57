"""Gemma 4's tool format. A call is <|tool_call>call:NAME{key:<|"|>text<|"|>,n:7}<tool_call|>.

That is JSON with bare keys, and with strings that stand unescaped between two special tokens.
"""

import re
from typing import Any

import msgspec

from ..grammar.rules import TagRules, quoted
from ..params.structured import Schema
from ..params.tool_choice import Function
from ..text.tags import without_partial_tag
from .base import Call, CallRules, ToolFormat
from .schemas import SchemaRules, members

CALL, END_CALL, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
NAMED = re.compile(r"\s*call:([^{]+)(\{.*\})\s*", re.DOTALL)
BEGUN = re.compile(r"\s*call:([^{]+)(\{.*)", re.DOTALL)
BARE_KEY = re.compile(r'(?<=[{,])([^{}\[\],:"]+):')
ANY_KEY = r'/[^{}\[\],:"<\s]+:/'


class Gemma4(ToolFormat):
    start, end = CALL, END_CALL
    tags = (CALL, END_CALL, QUOTE)
    separator = ""

    def is_unfinished(self, text: str) -> bool:
        return text.count(QUOTE) % 2 == 1

    def read(self, block: str) -> Call:
        if not (call := NAMED.fullmatch(block.removeprefix(CALL).removesuffix(END_CALL))):
            raise ValueError("no function")
        arguments = _as_json(call[2].split(QUOTE))
        msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
        return Call(call[1].strip(), arguments)

    def preview(self, begun: str) -> Call | None:
        if not (call := BEGUN.match(begun.removeprefix(CALL))):
            return None
        *pieces, last = call[2].split(QUOTE)
        if len(pieces) % 2 == 0:  # outside a string, where a key is known only by its colon
            return Call(call[1].strip(), _as_json(pieces))
        return Call(call[1].strip(), _as_json([*pieces, without_partial_tag(last, QUOTE)])[:-1])

    def call_rules(self, functions: list[Function], tags: TagRules) -> CallRules:
        call, bodies = CallRules([], []), []
        for i, function in enumerate(functions):
            values = _Values(f"f{i}", function, tags)
            # With its brace, since the lexer could not choose between a name and a longer one.
            inside = " | ".join(map(values.object_inside, values.branches(values.root)))
            bodies.append(f'{quoted(function["name"] + "{")} ({inside}) "}}"')
            call.rules += values.rules
            call.subgrammars += values.subgrammars
        call.rules.append(f'call: "call:" ({" | ".join(bodies)}) {tags.tag(END_CALL)}')
        return call


def _as_json(pieces: list[str]) -> str:
    """They are structure and strings in turn."""
    return "".join(quoted(x) if i % 2 else _structure_as_json(x) for i, x in enumerate(pieces))


def _structure_as_json(text: str) -> str:
    text = re.sub(r"\bNone\b(?!\s*:)", "null", text)  # as the chat template writes it
    return BARE_KEY.sub(lambda key: quoted(key[1].strip()) + ":", text)


class _Values(SchemaRules):
    def __init__(self, prefix: str, function: Function, tags: TagRules) -> None:
        super().__init__(prefix, function)
        self._tags = tags
        self._known: dict[bytes, str] = {}  # the rule for a schema, which may refer to itself

    def value(self, schema: Any) -> str:
        if (key := msgspec.json.encode(schema)) not in self._known:
            name = self._known[key] = self.name()
            self.rules.append(f"{name}: {' | '.join(map(self._of_type, self.branches(schema)))}")
        return self._known[key]

    def object_inside(self, schema: Schema) -> str:
        """Keys come sorted, as the chat template writes them."""
        listed = sorted(members(self.enforce(schema)), key=lambda member: member[0].lower())
        if not listed:
            if (others := schema.get("additionalProperties", True)) is False:
                return '""'
            member = f"{ANY_KEY} {self.value(others)}"
            return f'({member} ("," {member})*)?'
        first = rest = '""'  # the members from here on, before and after any has been written
        for key, each, required in reversed(listed):
            member = f"{quoted(key + ':')} {self.value(each)} {rest}"
            first = self.rule(member if required else f"{member} | {first}")
            rest = self.rule(f'"," {member}' if required else f'"," {member} | {rest}')
        return first

    def _of_type(self, schema: Schema) -> str:
        match schema["type"]:
            case "array" | "object" if "enum" in schema:
                return " | ".join(self.value(_exactly(each)) for each in schema["enum"])
            case "string":
                return self._string(schema)
            case "object":
                return f'"{{" {self.object_inside(schema)} "}}"'
            case "array":
                return f'"[" {self._array_inside(schema)} "]"'
            case _:
                return self.json(schema)

    def _string(self, schema: Schema) -> str:
        quote, text = self._tags.tag(QUOTE), self.text(schema, QUOTE)
        if self._tags.token_id(QUOTE) is None:
            return f"{quote} {self.rule(f'{text} {quote}', '[lazy]')}"
        self.rules.append(f"{(terminal := self.name().upper())}: {text}")
        return f"{quote} {terminal} {quote}"

    def _array_inside(self, schema: Schema) -> str:
        if (fixed := schema.get("x-items")) is not None:
            return ' "," '.join(map(self.value, fixed))
        low, high = int(self.enforce(schema).get("minItems", 0)), schema.get("maxItems")
        if high == 0 or (items := schema.get("items", True)) is False:
            return ""
        item = self.value(True if "prefixItems" in schema or type(items) is list else items)
        repeats = f"{{{max(low - 1, 0)},{'' if high is None else int(high) - 1}}}"
        more = "" if high == 1 else f'("," {item}){repeats}'
        return f"({item} {more})" + "?" * (not low)


def _exactly(value: Any) -> Schema:
    """The schema of one list or object."""
    if isinstance(value, list):
        return {"type": "array", "x-items": [{"const": each} for each in value]}
    listed = {key: {"const": each} for key, each in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": listed} | closed
