"""Tools, calls and results in the Qwen/Hermes format, for templates that would leave them out.

The messages and tools here are already escaped, so the only control tokens are the tags we add.
"""

import itertools
import json
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from ..prompts.messages import Message, Part

# The words on which Qwen's models were trained.
INSTRUCTIONS = """\
# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
%s
</tools>

For each function call, return a json object with function name and arguments within \
<tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>"""

_to_json = partial(json.dumps, ensure_ascii=False)


def with_tools_described(
    messages: list[Message], tools: list[dict[str, Any]], default_system: str
) -> list[Message]:
    if not messages or messages[0].role != "system":
        messages = [Message("system", (default_system,), "tools"), *messages]
    system, *others = messages
    instructions = INSTRUCTIONS % "\n".join(map(_to_json, tools))
    return [replace(system, parts=_joined([system.parts, [instructions]], "\n\n")), *others]


def with_calls_written(message: Message) -> Message:
    fields = dict(message.fields)
    blocks = []
    for call in fields.pop("tool_calls", ()):
        function = call.get("function") or call
        body = {"name": function.get("name"), "arguments": function.get("arguments", {})}
        blocks.append([f"<tool_call>\n{_to_json(body)}\n</tool_call>"])
    return replace(message, parts=_joined([message.parts, *blocks], "\n"), fields=fields)


def with_results_from_user(messages: list[Message]) -> list[Message]:
    """Each run of results becomes one user turn."""
    rewritten = []
    for role, run in itertools.groupby(messages, lambda message: message.role):
        if role != "tool":
            rewritten += run
            continue
        results = list(run)
        blocks = (
            _joined([["<tool_response>\n"], result.parts, ["\n</tool_response>"]], "")
            for result in results
        )
        rewritten.append(Message("user", _joined(blocks, "\n"), results[0].param))
    return rewritten


def _joined(blocks: Iterable[Iterable[Part]], separator: str) -> tuple[Part, ...]:
    """Text that meets at a seam becomes one part, lest the template put something in between."""
    runs: list[list[Part]] = []  # each is one image, or texts to fuse

    def fuse(part: Part) -> None:
        if runs and isinstance(part, str) and isinstance(runs[-1][0], str):
            runs[-1].append(part)
        elif part != "":
            runs.append([part])

    for block in blocks:
        if parts := [part for part in block if part != ""]:
            fuse(separator if runs else "")
            fuse(parts[0])
            runs += ([part] for part in parts[1:])
    return tuple("".join(map(str, run)) if len(run) > 1 else run[0] for run in runs)
