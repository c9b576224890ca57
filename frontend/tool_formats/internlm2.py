"""InternLM2's tool format, which the InternVL models on that decoder keep.

A call is <|action_start|><|plugin|>{"name": ..., "parameters": {...}}<|action_end|>.
"""

from dataclasses import replace
from typing import Any

from ..chat_messages import Message
from ..grammar.rules import TagRules
from ..params.tool_choice import Function
from .base import Call, CallRules, ToolFormat
from .json_calls import ends_in_string, name_and_arguments, preview_json_call, read_json_call
from .parts import to_json, with_calls_as

ACTION, END_ACTION, PLUGIN = "<|action_start|>", "<|action_end|>", "<|plugin|>"


class InternLM2(ToolFormat):
    start, end = ACTION, END_ACTION
    tags = (ACTION, END_ACTION, PLUGIN)

    def is_unfinished(self, text: str) -> bool:
        return ends_in_string(text)

    def read(self, block: str) -> Call:
        body = block.removeprefix(ACTION).removesuffix(END_ACTION)
        return read_json_call(body.lstrip().removeprefix(PLUGIN), "parameters")

    def preview(self, begun: str) -> Call | None:
        return preview_json_call(begun, "parameters")

    def call_rules(self, functions: list[Function], tags: TagRules) -> CallRules:
        body, subgrammars = name_and_arguments(functions, "parameters")
        rule = f'call: {tags.tag(PLUGIN)} "\\n{{\\"name\\": " {body} "}}" {tags.tag(END_ACTION)}'
        return CallRules([rule], subgrammars)


# Its chat templates know nothing of tools, and write any role as it is given.


def with_tools_described(
    messages: list[Message], tools: list[dict[str, Any]], default_system: str
) -> list[Message]:
    """Lists the tools in a turn of their own, after the system message."""
    functions = to_json([tool["function"] for tool in tools])
    at = int(bool(messages) and messages[0].role == "system")
    return [*messages[:at], Message(f"system name={PLUGIN}", (functions,), "tools"), *messages[at:]]


def with_calls_written(message: Message) -> Message:
    def write(name: Any, arguments: Any) -> str:
        return f"{ACTION}{PLUGIN}\n{to_json({'name': name, 'parameters': arguments})}{END_ACTION}"

    return with_calls_as(write, "", message)


def with_results_from_environment(messages: list[Message]) -> list[Message]:
    return [
        replace(message, role=f"environment name={PLUGIN}") if message.role == "tool" else message
        for message in messages
    ]
