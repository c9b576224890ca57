"""JSON Schema for the formats whose arguments are not JSON, so that llguidance cannot read it."""

import itertools
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from llguidance import regex_to_lark

from ..grammar.rules import Subgrammar, json_grammar, parameters_of, quoted
from ..params.structured import Schema
from ..params.tool_choice import Function

TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number"}
TYPE_NAMES |= {list: "array", dict: "object", type(None): "null"}
ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
MAX_BRANCHES = 256
# What these rules do not enforce. Numbers, and values left to llguidance, have all their keywords.
UNENFORCED = {
    "string": {"format"},
    "array": {"prefixItems", "contains", "uniqueItems"},
    "object": {"patternProperties", "propertyNames", "minProperties", "maxProperties"},
}
UNENFORCED_ANYWHERE = {"allOf", "not", "if", "dependentRequired", "dependentSchemas"}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one type, and with any `const` as `enum`."""
    visits = itertools.count()

    def expand(schema: Any) -> Iterator[Schema]:
        if next(visits) > MAX_BRANCHES:
            raise ValueError(f"a value has over {MAX_BRANCHES} alternatives, or refers to itself.")
        match {} if schema is True else schema:
            case {"$ref": str(reference), **rest}:
                yield from expand(_referred(reference, root) | rest)
            case (
                {"anyOf": list(choices), **rest}
                | {"oneOf": list(choices), **rest}
                | {"allOf": [_] as choices, **rest}
            ):
                for choice in choices:
                    yield from expand(rest | choice if isinstance(choice, dict) else choice)
            case {"const": value, **rest}:
                yield from expand(rest | {"enum": [value]})
            case {"enum": list(values)}:
                for name in dict.fromkeys(TYPE_NAMES[type(value)] for value in values):
                    yield {"type": name, "enum": [v for v in values if TYPE_NAMES[type(v)] == name]}
            case dict() as plain:
                types = plain.get("type", ALL_TYPES)
                yield from (plain | {"type": t} for t in ([types] if type(types) is str else types))
            case False:
                pass
            case _:
                raise ValueError(f"{schema!r:.80} is no schema.")

    return list(expand(schema))


def _referred(reference: str, root: Schema) -> Schema:
    start, *steps = unquote(reference).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    if not isinstance(found, dict):
        raise ValueError(f"the reference {reference!r:.80} leads nowhere.")
    return found


def members(schema: Schema) -> list[tuple[str, Any, bool]]:
    """An object's declared keys, each with its schema and whether it is required."""
    required = dict.fromkeys(schema.get("required") or (), True)
    listed = dict(schema.get("properties") or {})
    listed |= {key: True for key in required if key not in listed}
    return [(key, each, key in required) for key, each in listed.items() if each is not False]


class SchemaRules:
    """Gathers the Lark rules and the JSON subgrammars for one function's arguments."""

    def __init__(self, prefix: str, function: Function) -> None:
        self.rules: list[str] = []
        self.subgrammars: list[Subgrammar] = []
        self.root = parameters_of(function)
        self._function = function
        self._names = (f"{prefix}_{i}" for i in itertools.count())

    def name(self) -> str:
        return next(self._names)

    def rule(self, body: str, options: str = "") -> str:
        self.rules.append(f"{(name := self.name())}{options}: {body}")
        return name

    def branches(self, schema: Any) -> list[Schema]:
        if not (found := branches(schema, self.root)):
            raise ValueError(f"a parameter of {self._function['name']!r} allows no value.")
        return found

    def enforce(self, schema: Schema) -> Schema:
        """Refuses, for a strict tool, what only JSON's own grammar could hold a value to."""
        missed = schema.keys() & (UNENFORCED.get(schema["type"], set()) | UNENFORCED_ANYWHERE)
        if missed and self._function.get("strict"):
            raise ValueError(
                f"this model's tool format cannot be held to {min(missed)!r}, in "
                f'{self._function["name"]!r}. Leave it out, or set "strict": false.'
            )
        return schema

    def json(self, schema: Schema) -> str:
        """A value in JSON."""
        if "$ref" in str(schema):
            schema = _rebased(schema) | {"$defs": {"root": _rebased(self.root)}}
        name = self.name()
        self.subgrammars.append(json_grammar(name, schema, not self._function.get("strict")))
        return f"@{name}"

    def text(self, schema: Schema, end: str) -> str:
        """A terminal for a string as it is, unquoted. It cannot hold `end`."""
        if "enum" in self.enforce(schema):
            return f"({' | '.join(map(quoted, schema['enum']))})"
        low, high = int(schema.get("minLength", 0)), schema.get("maxLength")
        ending = "".join(f"\\x{ord(character):02x}" for character in end)
        terms = [f"/(?s:.{{{low},{'' if high is None else int(high)}}})/"]
        terms.append(f"~/(?s:.*){ending}(?s:.*)/")
        if self._function.get("strict") and (pattern := schema.get("pattern")):
            terms.append(f"/{regex_to_lark(_whole_match(pattern))}/")
        return f"({' & '.join(terms)})"


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    if pattern.endswith("$") and not pattern.endswith("\\$"):
        return f"{before}(?:{pattern.removeprefix('^')[:-1]})"
    return f"{before}(?:{pattern.removeprefix('^')})(?s:.*)"


def _rebased(schema: Any) -> Any:
    """Points references at the copy of the whole schema that `SchemaRules.json` adds."""
    if isinstance(schema, list):
        return list(map(_rebased, schema))
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebased(value) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str):
        moved["$ref"] = reference.replace("#", "#/$defs/root", 1)
    return moved
