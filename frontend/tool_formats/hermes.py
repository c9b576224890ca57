"""The Hermes tool format, of Qwen's models before 3.5 and of any model without its own.

A call is <tool_call>{"name": ..., "arguments": {...}}</tool_call>.
"""

import itertools
from dataclasses import replace
from typing import Any

from ..chat_messages import Message
from ..grammar.rules import TagRules
from ..params.tool_choice import Function
from .base import Call, CallRules, ToolFormat
from .json_calls import ends_in_string, name_and_arguments, preview_json_call, read_json_call
from .parts import joined, to_json, with_calls_as

CALL, END_CALL = "<tool_call>", "</tool_call>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"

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


class Hermes(ToolFormat):
    start, end = tags = CALL, END_CALL

    def is_unfinished(self, text: str) -> bool:
        return ends_in_string(text)

    def read(self, block: str) -> Call:
        return read_json_call(block.removeprefix(CALL).removesuffix(END_CALL), "arguments")

    def preview(self, begun: str) -> Call | None:
        return preview_json_call(begun, "arguments")

    def call_rules(self, functions: list[Function], tags: TagRules) -> CallRules:
        body, subgrammars = name_and_arguments(functions, "arguments")
        rule = f'call: "\\n{{\\"name\\": " {body} "}}\\n" {tags.tag(END_CALL)}'
        return CallRules([rule], subgrammars)


HERMES = Hermes()


def with_tools_described(
    messages: list[Message], tools: list[dict[str, Any]], default_system: str
) -> list[Message]:
    """Appends the tools and the instructions to the system message."""
    if not messages or messages[0].role != "system":
        messages = [Message("system", (default_system,), "tools"), *messages]
    system, *others = messages
    instructions = INSTRUCTIONS % "\n".join(map(to_json, tools))
    return [replace(system, parts=joined([system.parts, [instructions]], "\n\n")), *others]


def with_calls_written(message: Message) -> Message:
    """Moves an assistant message's `tool_calls` into its text."""

    def write(name: Any, arguments: Any) -> str:
        return f"{CALL}\n{to_json({'name': name, 'arguments': arguments})}\n{END_CALL}"

    return with_calls_as(write, "\n", message)


def with_results_from_user(messages: list[Message]) -> list[Message]:
    """Turns each series of consecutive tool results into one user message."""
    rewritten = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        if role != "tool":
            rewritten += group
            continue
        results = list(group)
        blocks = (
            joined([[f"{RESULT}\n"], result.parts, [f"\n{END_RESULT}"]], "") for result in results
        )
        rewritten.append(Message("user", joined(blocks, "\n"), results[0].param))
    return rewritten
