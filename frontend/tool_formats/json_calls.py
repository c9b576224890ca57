"""What the formats share whose call is one JSON object, with a name and its arguments."""

import re
from typing import Literal

import msgspec

from ..grammar.rules import Subgrammar, arguments_grammar, quoted
from ..params.tool_choice import Function
from .base import Call

JSON_ESCAPE = re.compile(r"\\.", re.DOTALL)
OPENING = re.compile(r'"name"\s*:\s*"([^"\\]+)"\s*,\s*"(\w+)"\s*:\s*(?=\{)')
STRING_OR_BRACE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}]', re.DOTALL)


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b"{}")  # kept as written, so no number is rounded


class _CallWithParameters(_Call, rename={"arguments": "parameters"}):
    arguments: msgspec.Raw = msgspec.Raw(b"{}")
    type: Literal["function"] = "function"


Key = Literal["arguments", "parameters"]


def between_quotes(text: str) -> list[str]:
    """JSON's structure at even indices, and its strings at odd ones."""
    return JSON_ESCAPE.sub("", text).split('"')


def ends_in_string(text: str) -> bool:
    return len(between_quotes(text)) % 2 == 0


def read_json_call(text: str, key: Key) -> Call:
    call = msgspec.json.decode(text, type=_Call if key == "arguments" else _CallWithParameters)
    arguments = bytes(call.arguments).decode()
    if arguments.startswith('"'):  # JSON inside a string, as in OpenAI's API
        arguments = msgspec.json.decode(arguments, type=str)
    msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    return Call(call.name, arguments)


def preview_json_call(begun: str, key: Key) -> Call | None:
    if not (opening := OPENING.search(begun)) or opening[2] != key:
        return None
    if begun.count("{", 0, opening.start()) != 1:  # it is no key of the call's own
        return None
    arguments, depth = begun[opening.end() :], 0
    for piece in STRING_OR_BRACE.finditer(arguments):
        if not (depth := depth + (piece[0] == "{") - (piece[0] == "}")):
            return Call(opening[1], arguments[: piece.start()])
    return Call(opening[1], arguments)


def name_and_arguments(functions: list[Function], key: Key) -> tuple[str, list[Subgrammar]]:
    """Lark for a call from its name's opening quote up to its closing brace."""
    bodies = (
        quoted(f'{quoted(function["name"])}, "{key}": ') + f" @f{i}"
        for i, function in enumerate(functions)
    )
    subgrammars = [arguments_grammar(f"f{i}", each) for i, each in enumerate(functions)]
    return f"({' | '.join(bodies)})", subgrammars
