"""Writing tools and calls into messages, for chat templates that ignore them.

The messages and tools are already escaped, so the only control tokens in them are a format's own.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from ..chat_messages import Message, Part

to_json = partial(json.dumps, ensure_ascii=False)


def with_calls_as(write: Callable[[Any, Any], str], separator: str, message: Message) -> Message:
    """Moves an assistant message's `tool_calls` into its text. `write` takes name and arguments."""
    fields = dict(message.fields)
    functions = (call.get("function") or call for call in fields.pop("tool_calls", ()))
    blocks = ([write(each.get("name"), each.get("arguments", {}))] for each in functions)
    return replace(message, parts=joined([message.parts, *blocks], separator), fields=fields)


def joined(blocks: Iterable[Iterable[Part]], separator: str) -> tuple[Part, ...]:
    """Joins lists of parts. Texts that meet are merged, or a template might add a separator."""
    groups: list[list[Part]] = []  # each is one image, or texts to merge

    def append(part: Part) -> None:
        if groups and isinstance(part, str) and isinstance(groups[-1][0], str):
            groups[-1].append(part)
        elif part != "":
            groups.append([part])

    for block in blocks:
        if parts := [part for part in block if part != ""]:
            append(separator if groups else "")
            append(parts[0])
            groups += ([part] for part in parts[1:])
    return tuple("".join(map(str, group)) if len(group) > 1 else group[0] for group in groups)
