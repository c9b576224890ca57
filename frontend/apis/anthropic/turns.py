"""Reads Anthropic's turns, with their content blocks, as typed messages."""

from dataclasses import replace
from typing import Any

from ...chat_messages import Message, Part
from ...errors import InvalidValue, UnsupportedParameter
from ...params.validation import check_text, wrong_type
from ...prompts.message_reader import MessageReader
from ...prompts.part_reader import read_part
from ..bodies import unsupported_type

BLOCK_TYPES = "Send text, image, document, thinking, tool_use and tool_result blocks."
FAILED = "Error: "  # chat templates have no other way to mark a result


class TurnReader(MessageReader):
    def __init__(self, system: Any) -> None:
        super().__init__()
        self._system = system

    def read(self, messages: Any) -> list[Message]:
        system = self.read_content(self._system, "system")
        read = [Message("system", system, "system")] if system else []
        for turn, param in self.listed(messages):
            read += self._read_turn(turn, param)
        if (last := read[-1]).role == "assistant" and "tool_calls" not in last.fields:
            read[-1:] = [replace(last, is_prefix=True)] if last.parts else []
        if not read:
            raise InvalidValue("messages must have some content.", "messages")
        return read

    def read_parts(self, part: Any, param: str) -> tuple[Part, ...]:
        if not isinstance(part, dict):
            raise wrong_type(param, "an object with a type", part)
        if (kind := part.get("type")) == "text":
            return (check_text(part.get("text"), f"{param}.text"),)
        if kind not in ("image", "document"):
            raise unsupported_type("a block", kind, param, BLOCK_TYPES)
        for name in ("citations", "transformations"):
            if part.get(name) not in (None, {}, {"enabled": False}):
                raise UnsupportedParameter(f"{param}.{name} is not supported. Leave it out.", param)
        labels = (self.read_content(part.get(x), f"{param}.{x}") for x in ("title", "context"))
        return (*(each for label in labels for each in label), *self._read_source(part, param))

    def _read_turn(self, turn: Any, param: str) -> list[Message]:
        """Tool results become messages of their own, before the rest of their turn."""
        if not isinstance(turn, dict):
            raise wrong_type(param, "an object with a role and content", turn)
        role, content = turn.get("role"), turn.get("content")
        if role not in ("user", "assistant", "system"):
            raise InvalidValue(f"{param}.role must be user, assistant or system.", f"{param}.role")
        if not isinstance(content, list):
            return [Message(role, self.read_content(content, f"{param}.content"), param)]
        self.count(len(content), param)
        results, parts, thoughts, calls = [], [], [], []
        for index, block in enumerate(content):
            place = f"{param}.content[{index}]"
            match role, block:
                case "user", {"type": "tool_result"}:
                    results.append(self._read_result(block, place))
                case "assistant", {"type": "thinking"}:
                    thoughts.append(check_text(block.get("thinking"), f"{place}.thinking"))
                case "assistant", {"type": "tool_use"}:
                    named = block.get("id"), block.get("name"), block.get("input", {})
                    calls.append(self.read_call(*named, place))
                case _, {"type": "tool_result" | "thinking" | "tool_use" as kind}:
                    raise InvalidValue(f"{place}: a {role} turn cannot hold {kind}.", place)
                case _:
                    parts += [part for part in self.read_parts(block, place) if part != ""]
        fields = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        rest = Message(role, tuple(parts), param, {k: v for k, v in fields.items() if v})
        return [*results, rest] if parts or not results else results

    def _read_result(self, block: dict[str, Any], param: str) -> Message:
        fields = {"tool_call_id": check_text(block.get("tool_use_id"), f"{param}.tool_use_id")}
        parts = self.read_content(block.get("content"), f"{param}.content")
        if block.get("is_error") or block.get("status") == "failed":
            starts_with_text = bool(parts) and isinstance(parts[0], str)
            parts = (f"{FAILED}{parts[0]}", *parts[1:]) if starts_with_text else (FAILED, *parts)
        return Message("tool", parts, param, fields)

    def _read_source(self, block: dict[str, Any], param: str) -> tuple[Part, ...]:
        match block.get("source"):
            case {"type": "base64", "data": str(data)}:
                where = {"url": f"data:;base64,{data}"}
            case {"type": "url", "url": str(url)}:
                where = {"url": url}
            case {"type": "file", "file_id": str(file_id)}:
                where = {"file_id": file_id}
            case {"type": "text", "data": str(content)} | {"type": "content", "content": content}:
                return self.read_content(content, f"{param}.source")
            case _:
                raise InvalidValue(
                    f'{param}.source must be {{"type": "base64", "data": ...}}, or have the type '
                    "url, file, text or content, with its field.",
                    f"{param}.source",
                )
        own = ("source", "title", "context", "citations", "transformations")
        settings = {name: value for name, value in block.items() if name not in own}
        return (read_part(settings | where | {"type": "image"}, param),)
