"""Reads a list of input items as typed messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...chat_messages import Message, Part
from ...errors import InvalidValue
from ...params.validation import check_text, wrong_type
from ...prompts.message_reader import MessageReader
from ..bodies import unsupported_type

ITEM_TYPES = "Send messages, reasoning, function_call and function_call_output items."


@dataclass
class _AssistantTurn:
    """Consecutive items that the model wrote, which a chat has as one message."""

    param: str
    reasoning: str = ""
    parts: list[Part] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)

    def message(self) -> Message:
        fields = {"reasoning_content": self.reasoning, "tool_calls": self.calls}
        kept = {name: value for name, value in fields.items() if value}
        return Message("assistant", tuple(self.parts), self.param, kept)


class ItemReader(MessageReader):
    def __init__(self, instructions: str | None, earlier: Sequence[Any]) -> None:
        """`earlier` has the items that lead up to and include the previous response."""
        super().__init__()
        self._instructions, self._earlier = instructions, earlier
        self._turns: list[Message | _AssistantTurn] = []

    def read(self, messages: Any) -> list[Message]:
        self.count(len(self._earlier) + len(messages), "input")
        if parts := self.read_content(self._instructions, "instructions"):
            self._turns.append(Message("system", parts, "instructions"))
        for name, items in [("previous_response_id", self._earlier), ("input", messages)]:
            for index, item in enumerate(items):
                self._read_item(item, f"{name}[{index}]")
        if not self._turns:
            raise InvalidValue("input must be a text, or a list of at least one item.", "input")
        return [each if isinstance(each, Message) else each.message() for each in self._turns]

    def _read_item(self, item: Any, param: str) -> None:
        if not isinstance(item, dict):
            raise wrong_type(param, "an object with a role or a type", item)
        match item.get("type") or "message":
            case "message":
                plain = {"role": item.get("role"), "content": item.get("content")}
                self._add_message(self.read_message(plain, param))
            case "reasoning":
                self._assistant(param).reasoning += self._reasoning(item, param)
            case "function_call":
                named = item.get("call_id"), item.get("name"), item.get("arguments", "")
                self._assistant(param).calls.append(self.read_call(*named, param))
            case "function_call_output":
                fields = {"tool_call_id": check_text(item.get("call_id"), f"{param}.call_id")}
                parts = self.read_content(item.get("output"), f"{param}.output")
                self._turns.append(Message("tool", parts, param, fields))
            case other:
                raise unsupported_type("an item", other, param, ITEM_TYPES)

    def _add_message(self, message: Message) -> None:
        if message.role != "assistant":
            self._turns.append(message)
            return
        if (turn := self._assistant(message.param)).parts and not turn.calls:
            self._turns.append(turn := _AssistantTurn(message.param))
        turn.parts += message.parts

    def _assistant(self, param: str) -> _AssistantTurn:
        if not (self._turns and isinstance(turn := self._turns[-1], _AssistantTurn)):
            self._turns.append(turn := _AssistantTurn(param))
        return turn

    def _reasoning(self, item: dict[str, Any], param: str) -> str:
        name = "content" if item.get("content") else "summary"
        parts, param = item.get(name) or [], f"{param}.{name}"
        if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
            raise wrong_type(param, "a list of objects with a text", parts)
        self.count(len(parts), param)
        return "\n".join(check_text(part.get("text"), param) for part in parts)
