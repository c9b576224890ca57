"""The Hermes tool format, which Qwen's models use: its prompt, its parser and its grammar.

A call is <tool_call>{"name": ..., "arguments": {...}}</tool_call>.
"""

import itertools
import json
import re
import secrets
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from ..chat_messages import Message, Part
from ..grammar.rules import (
    ANY_TEXT,
    ROOT,
    Subgrammar,
    TagRules,
    arguments_grammar,
    lark_grammar,
    quoted,
)
from ..outputs import ToolCall
from ..params.tool_choice import ToolUse
from ..text.tags import hold_back_partial_tag

CALL, END_CALL = "<tool_call>", "</tool_call>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
OUTPUT_TAGS = (CALL, END_CALL)  # those that the model writes

# Word for word the prompt on which Qwen's models were trained.
INSTRUCTIONS = f"""\
# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
%s
</tools>

For each function call, return a json object with function name and arguments within \
{CALL}{END_CALL} XML tags:
{CALL}
{{"name": <function-name>, "arguments": <args-json-object>}}
{END_CALL}"""

JSON_ESCAPE = re.compile(r"\\.", re.DOTALL)

_to_json = partial(json.dumps, ensure_ascii=False)


# The prompt, for chat templates that ignore tools, calls or results. The messages and tools are
# already escaped, so the only control tokens in them are the tags added here.


def with_tools_described(
    messages: list[Message], tools: list[dict[str, Any]], default_system: str
) -> list[Message]:
    """Appends the tools and the instructions to the system message."""
    if not messages or messages[0].role != "system":
        messages = [Message("system", (default_system,), "tools"), *messages]
    system, *others = messages
    instructions = INSTRUCTIONS % "\n".join(map(_to_json, tools))
    return [replace(system, parts=_joined([system.parts, [instructions]], "\n\n")), *others]


def with_calls_written(message: Message) -> Message:
    """Moves an assistant message's `tool_calls` into its text."""
    fields = dict(message.fields)
    blocks = []
    for call in fields.pop("tool_calls", ()):
        function = call.get("function") or call
        body = {"name": function.get("name"), "arguments": function.get("arguments", {})}
        blocks.append([f"{CALL}\n{_to_json(body)}\n{END_CALL}"])
    return replace(message, parts=_joined([message.parts, *blocks], "\n"), fields=fields)


def with_results_from_user(messages: list[Message]) -> list[Message]:
    """Turns each series of consecutive tool results into one user message."""
    rewritten = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        if role != "tool":
            rewritten += group
            continue
        results = list(group)
        blocks = (
            _joined([[f"{RESULT}\n"], result.parts, [f"\n{END_RESULT}"]], "") for result in results
        )
        rewritten.append(Message("user", _joined(blocks, "\n"), results[0].param))
    return rewritten


def _joined(blocks: Iterable[Iterable[Part]], separator: str) -> tuple[Part, ...]:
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


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b"{}")  # kept as written, so no number is rounded


class ToolCallParser:
    """Extracts calls from streamed text. The result never depends on how the text is chunked.

    A call is held back until it is complete, and the whitespace before it is dropped. One that is
    malformed, or that names no tool in `names`, stays content.
    """

    def __init__(self, names: Collection[str], parallel: bool) -> None:
        self.call_count = 0
        self._names = names
        self._parallel = parallel
        self._held = ""
        self._searched = 0  # where the search for the closing tag resumes; 0 outside a call

    @property
    def done(self) -> bool:
        """Whether generation must stop: parallel calls are off, and one call has been made."""
        return self.call_count > 0 and not self._parallel

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        """The content and the calls that are safe to emit."""
        if not self._names:
            return text, []
        self._held += text
        content, calls = "", []
        while not self.done:
            if not self._searched:
                if (start := self._held.find(CALL)) < 0:
                    safe, self._held = hold_back_partial_tag(self._held, CALL)
                    return content + safe, calls
                safe = self._held[:start].rstrip()
                content, self._held = content + safe, self._held[len(safe) :]
            if (end := self._find_end()) is None:
                break
            block, self._held, self._searched = self._held[:end], self._held[end:], 0
            if call := self._parse(block):
                calls.append(call)
            else:
                content += block
        return content, calls

    def finish(self) -> tuple[str, list[ToolCall]]:
        """Flushes what was held back. Models often leave out the last call's closing tag."""
        held, self._held = self._held, ""
        if self.done or (self.call_count and held.isspace()):
            return "", []
        call = self._parse(held) if self._searched else None
        return ("", [call]) if call else (held, [])

    def _find_end(self) -> int | None:
        """The index just past the first closing tag that is not inside a JSON string."""
        while (start := self._held.find(END_CALL, self._searched)) >= 0:
            self._searched = start + len(END_CALL)
            if JSON_ESCAPE.sub("", self._held[:start]).count('"') % 2 == 0:
                return self._searched
        self._searched = max(self._searched, len(self._held) - len(END_CALL) + 1, 1)
        return None

    def _parse(self, block: str) -> ToolCall | None:
        try:
            body = block.strip().removeprefix(CALL).removesuffix(END_CALL)
            call = msgspec.json.decode(body, type=_Call)
            arguments = bytes(call.arguments).decode()
            if arguments.startswith('"'):  # JSON inside a string, as in OpenAI's API
                arguments = msgspec.json.decode(arguments, type=str)
            msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, RecursionError):
            return None
        if call.name not in self._names:
            return None
        self.call_count += 1
        return ToolCall(self.call_count - 1, f"call_{secrets.token_hex(12)}", call.name, arguments)


def call_grammar(tools: ToolUse, answer: Subgrammar | None, tags: TagRules) -> list[Subgrammar]:
    """A grammar in which every call is valid for one of `tools.functions`.

    Unless a call is required, the output may instead match `answer` or, if there is none, be any
    text with calls in it.
    """
    subgrammars = [arguments_grammar(f"f{i}", each) for i, each in enumerate(tools.functions)]
    bodies = (
        quoted(f'{quoted(function["name"])}, "arguments": ') + f" @f{i}"
        for i, function in enumerate(tools.functions)
    )
    start, end = tags.tag(CALL), tags.tag(END_CALL)
    calls = f'{start} call ("\\n" {start} call)*' if tools.parallel else f"{start} call"
    if tools.required:
        rules = [f"start: {calls}"]
    elif answer:
        rules = [f"start: @{answer['name']} | {calls}"]
        subgrammars.append(answer)
    else:
        rules = ["start: (lead call)* TEXT?", *tags.text_through("lead", CALL), ANY_TEXT]
    rules.append(f'call: "\\n{{\\"name\\": " ({" | ".join(bodies)}) "}}\\n" {end}')
    return [lark_grammar(ROOT, *rules), *subgrammars]
