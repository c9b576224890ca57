"""The pieces from which llguidance grammars are put together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from ..params.structured import Schema
from ..params.tool_choice import Function

# A grammar is a list of named subgrammars, which refer to one another as @name. The first is the
# root, and an answer's is called ROOT so that the rules for reasoning can refer to it.
Subgrammar = dict[str, Any]
ROOT = "reply"

ANY_TEXT = "TEXT: /(?s:.*)/"
# Enough to indent. Without a bound, a model that the mask keeps from its likeliest tokens may
# sample whitespace for ever.
JSON_WHITESPACE = r" |\n[ \t]{0,32}"
NO_ARGUMENTS: Schema = {"additionalProperties": False}


@dataclass(frozen=True)
class TagRules:
    """Lark for tags such as </think>, which are one token in some vocabularies but not in all."""

    token_id: Callable[[str], int | None]

    def tag(self, text: str) -> str:
        token = self.token_id(text)
        return quoted(text) if token is None else f"<[{token}]>"

    def text_through(self, name: str, tag: str) -> list[str]:
        """Rules by which `name` matches any text up to and including the first `tag`.

        A tag that is spelled out in ordinary tokens counts too, as it does for the output parsers.
        The grammar must also have ANY_TEXT.
        """
        spelled = f"{name}_spelled[lazy]: TEXT {quoted(tag)}"
        if self.token_id(tag) is None:
            return [f"{name}: {name}_spelled", spelled]
        return [f"{name}: {name}_spelled | TEXT? {self.tag(tag)}", spelled]


def lark_grammar(name: str, *rules: str) -> Subgrammar:
    return {"name": name, "lark_grammar": "\n".join(rules)}


def json_grammar(name: str, schema: Schema, lenient: bool = False) -> Subgrammar:
    """With `lenient`, llguidance ignores the schema keywords that it cannot enforce."""
    options = {"whitespace_pattern": JSON_WHITESPACE, "lenient": lenient}
    options.update(schema.get("x-guidance") or {})
    return {"name": name, "json_schema": schema | {"x-guidance": options}}


def is_lenient(subgrammar: Subgrammar) -> bool:
    return (
        "json_schema" in subgrammar and subgrammar["json_schema"]["x-guidance"]["lenient"] is True
    )


def parameters_of(function: Function) -> Schema:
    schema = {"type": "object"} | (function.get("parameters") or NO_ARGUMENTS)
    if schema["type"] != "object":
        raise ValueError(f'the parameters of {function["name"]!r} must have the type "object".')
    return schema


def arguments_grammar(name: str, function: Function) -> Subgrammar:
    """A tool's arguments, as one JSON object."""
    return json_grammar(name, parameters_of(function), lenient=not function.get("strict"))


def quoted(text: str) -> str:
    """A string literal, in JSON or in Lark."""
    return msgspec.json.encode(text).decode()
