"""Finds the parts of a JSON schema that llguidance cannot enforce, and takes them out.

llguidance's own lenient mode passes over keywords that it does not know, but still fails on a
value that it cannot compile: a pattern with look-ahead, the bounds of an int64, `"type": "any"`.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from itertools import groupby, islice
from typing import Any

import msgspec

from ..params.structured import Schema

# The longest runs of optional properties that fit the 2,000 items of llguidance's parser. Longer
# ones compile, and then fail in the middle of an answer. With a higher limit on items, a mask for
# 3,000 takes over 100 ms, and every stream waits for it.
MAX_IF_ALL_OPTIONAL = 498
MAX_BEFORE_REQUIRED = 666
MAX_AFTER_REQUIRED = 998
MAX_TRIED_SUBSCHEMAS, MAX_TRIED_KEYWORDS = 1024, 32  # each try is a compile

# Keywords that hold subschemas by name, and those that hold one or a list.
DEFINITIONS = {"$defs", "definitions"}
NAMED = {"properties", "patternProperties", *DEFINITIONS}
NESTED = {"items", "prefixItems", "additionalItems", "additionalProperties"}
NESTED |= {"allOf", "anyOf", "oneOf"}
NEVER_AT_FAULT = {"title", "description", "default", "examples", "$ref", "x-guidance"}

Compiles = Callable[[Schema], Awaitable[bool]]


def find_too_wide(schemas: list[Schema]) -> str:
    """A problem that compiling does not show; empty if there is none."""
    referenced = {str(node.get("$ref")).rpartition("/")[2] for node in _subschemas(schemas)}
    for node in _subschemas(schemas, referenced):
        if count := _too_many_optional(node):
            return (
                f"an object has {count} optional properties in a row. Require some, or nest them, "
                f"so that no run is longer than {MAX_IF_ALL_OPTIONAL}."
            )
    return ""


async def relax(schemas: list[Schema], compiles: Compiles) -> list[Schema]:
    """Copies without the keywords that fail to compile. All the others are still enforced."""
    copies, alike = await asyncio.to_thread(_copy_and_group, schemas)
    for nodes in islice(alike, MAX_TRIED_SUBSCHEMAS):
        for keyword in await _failing_keywords(_own_keywords(nodes[0]), compiles):
            for node in nodes:
                del node[keyword]
                if keyword == "patternProperties":  # what these matched is now additional
                    node.pop("additionalProperties", None)
    return copies


def _copy_and_group(schemas: list[Schema]) -> tuple[list[Schema], list[list[Schema]]]:
    """The copies, and their subschemas grouped by their own keywords, so each is tried once."""
    copies = msgspec.json.decode(msgspec.json.encode(schemas))
    alike: defaultdict[bytes, list[Schema]] = defaultdict(list)
    for node in _subschemas(copies):
        if _too_many_optional(node):
            required = _required(node)
            node["properties"] = {k: v for k, v in node["properties"].items() if k in required}
            node.pop("additionalProperties", None)
        alike[msgspec.json.encode(_own_keywords(node))].append(node)
    return copies, list(alike.values())


async def _failing_keywords(keywords: Schema, compiles: Compiles) -> list[str]:
    """Some fail only together, so each is tried with those that were kept before it."""
    if len(keywords) > MAX_TRIED_KEYWORDS or await compiles(keywords):
        return []
    kept: Schema = {}
    for name in sorted(keywords, key=lambda name: name != "type"):
        if await compiles(tried := kept | {name: keywords[name]}):
            kept = tried
    return [name for name in keywords if name not in kept]


def _own_keywords(node: Schema) -> Schema:
    """A subschema without its own subschemas, which are tried by themselves."""
    own = {}
    for name, value in node.items():
        match name, value:
            case "patternProperties", dict():
                own[name] = dict.fromkeys(value, True)
            case "required", list():
                pass
            case _, dict() if name in NAMED:
                pass
            case _, dict() | list() | bool() if name in NESTED:
                pass
            case _ if name not in NEVER_AT_FAULT:
                own[name] = value
    return own


def _subschemas(root: Any, definitions: set[str] | None = None) -> Iterator[Schema]:
    """Of those in `$defs`, only the `definitions`, if given."""
    pending = [root]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            yield node
            for name, value in node.items():
                if name in NESTED:
                    pending.append(value)
                elif name in NAMED and isinstance(value, dict):
                    every = definitions is None or name not in DEFINITIONS
                    pending += (
                        x for key, x in value.items() if every or key in (definitions or ())
                    )


def _too_many_optional(node: Schema) -> int:
    """The length of a run of optional properties that is too long; 0 if there is none."""
    if not isinstance(names := node.get("properties"), dict):
        return 0
    required = _required(node)
    limit = MAX_BEFORE_REQUIRED if required else MAX_IF_ALL_OPTIONAL
    for is_required, run in groupby(names, required.__contains__):
        if is_required:
            limit = MAX_AFTER_REQUIRED
        elif (count := len(list(run))) > limit:
            return count
    return 0


def _required(node: Schema) -> set[str]:
    names = node.get("required")
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()
