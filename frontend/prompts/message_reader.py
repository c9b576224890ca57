"""Validates OpenAI-style messages, and normalizes their many variants to typed ones."""

from typing import Any

from ..chat_messages import Message, Part
from ..errors import InvalidValue, RequestTooLarge, UnsupportedParameter
from ..params.validation import check_text, log_ignored, wrong_type
from .part_reader import read_media, read_part

__all__ = ["ROLES", "MessageReader", "read_media"]

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content")
PREFIX_FIELDS = ("prefix", "partial")  # Mistral's and Qwen's names for continue_final_message
UNSUPPORTED_FIELDS = {
    "audio": "Leave it out",
    "function_call": "Send tool_calls instead",
    "images": "Send them as image_url parts of the content",
    "tools": "Put them in the request's tools",
}
LIST_FIELDS = ("images", "tools")  # which ask for nothing if they are empty
HARMLESS_FIELDS = ("annotations", "cache_control", "parsed")
KNOWN_FIELDS = {
    *("role", "content", "refusal", "reasoning", "tool_calls"),
    *(*TEXT_FIELDS, *PREFIX_FIELDS, *UNSUPPORTED_FIELDS, *HARMLESS_FIELDS),
}

MAX_PIECES = 200_000  # messages, parts and the values in tool calls together
MAX_NESTING = 128


class MessageReader:
    """Reads one request. It refuses more messages, parts and values than any context holds.

    Each other API has a subclass for its own form of a conversation.
    """

    def __init__(self) -> None:
        self._pieces = 0

    def read(self, messages: Any) -> list[Message]:
        return [self.read_message(*each) for each in self.listed(messages)]

    def listed(self, messages: Any) -> list[tuple[Any, str]]:
        """Each with its place in the request."""
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidValue("messages must be a list of at least one message.", "messages")
        self.count(len(messages), "messages")
        return [(message, f"messages[{i}]") for i, message in enumerate(messages)]

    def check_json(self, value: Any, param: str, depth: int = 0) -> None:
        if depth > MAX_NESTING:
            raise InvalidValue(f"{param} is nested more than {MAX_NESTING} deep.", param)
        if isinstance(value, dict | list | tuple):
            self.count(len(value), param)
            for item in [*value, *value.values()] if isinstance(value, dict) else value:
                self.check_json(item, param, depth + 1)
        elif isinstance(value, str):
            check_text(value, param)
        elif not isinstance(value, int | float | None):
            raise wrong_type(param, "plain JSON", value)

    def read_message(self, message: Any, param: str) -> Message:
        if not isinstance(message, dict):
            raise wrong_type(param, "an object with a role and content", message)
        role = message.get("role")
        if not isinstance(role, str) or role not in ROLES:
            raise InvalidValue(f"{param}.role must be one of {', '.join(ROLES)}.", f"{param}.role")
        for name, fix in UNSUPPORTED_FIELDS.items():
            if message.get(name) is not None and (message[name] or name not in LIST_FIELDS):
                raise UnsupportedParameter(
                    f"{param}.{name} is not supported. {fix}.", f"{param}.{name}"
                )
        if not message.keys() <= KNOWN_FIELDS:
            self.count(len(message), param)
            log_ignored("message", message.keys() - KNOWN_FIELDS)
        parts = [*self.read_content(message.get("content"), f"{param}.content")]
        if message.get("refusal") is not None:
            parts.append(check_text(message["refusal"], f"{param}.refusal"))
        fields: dict[str, Any] = {
            name: check_text(message[name], f"{param}.{name}")
            for name in TEXT_FIELDS
            if message.get(name) is not None
        }
        if isinstance(reasoning := message.get("reasoning"), str):  # templates know the older name
            fields.setdefault("reasoning_content", check_text(reasoning, f"{param}.reasoning"))
        if (calls := message.get("tool_calls")) not in (None, []):
            if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
                raise wrong_type(f"{param}.tool_calls", "a list of objects", calls)
            self.check_json(calls, f"{param}.tool_calls")
            fields["tool_calls"] = calls
        kept = tuple(part for part in parts if part != "")
        is_prefix = role == "assistant" and any(
            message.get(name) in (True, "true") for name in PREFIX_FIELDS
        )
        return Message(ROLES[role], kept, param, fields, is_prefix=is_prefix)

    def read_content(self, content: Any, param: str) -> tuple[Part, ...]:
        if content is None or content == "":
            return ()
        if isinstance(content, str):
            return (check_text(content, param),)
        if not isinstance(content, list | tuple):
            raise wrong_type(param, "a string or a list of parts", content)
        self.count(len(content), param)
        groups = (self.read_parts(part, f"{param}[{i}]") for i, part in enumerate(content))
        return tuple(part for group in groups for part in group if part != "")

    def read_parts(self, part: Any, param: str) -> tuple[Part, ...]:
        return (read_part(part, param),)

    def read_call(self, call_id: Any, name: Any, arguments: Any, param: str) -> dict[str, Any]:
        """An earlier tool call, as chat templates take it."""
        self.check_json(arguments, param)
        if not (isinstance(call_id, str) and isinstance(name, str)):
            raise InvalidValue(f"{param} needs the call's id and its name, as strings.", param)
        function = {"name": check_text(name, param), "arguments": arguments}
        return {"id": check_text(call_id, param), "type": "function", "function": function}

    def count(self, pieces: int, param: str) -> None:
        self._pieces += pieces
        if self._pieces > MAX_PIECES:
            raise RequestTooLarge(
                f"The request has more than {MAX_PIECES} messages, parts and values. Send fewer.",
                param,
            )
