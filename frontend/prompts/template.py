"""Renders messages with a chat template, and rewrites those that the template cannot render."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from ...engine.errors import StartupError
from ..chat_messages import Message, Part
from ..errors import InvalidValue
from ..text.tokenizer import ESCAPE_MARKER, Tokenizer
from ..tool_formats.choice import choose_format
from .abilities import Turn, probe
from .template_files import TemplateFile

RESERVED_VARIABLES = {
    "messages",
    "conversations",
    "tools",
    "chat_template",
    "return_assistant_tokens_mask",
}


class ChatTemplate:
    def __init__(
        self, file: TemplateFile, tokenizer: Tokenizer, media_texts: Mapping[str, str]
    ) -> None:
        """`media_texts` has the placeholder text for each kind of media."""
        # Slow to import, and media processes never need it.
        from transformers.utils.chat_template_utils import render_jinja_template

        self.path = file.path
        self._tokenizer = tokenizer
        self._media_texts = media_texts
        self._variables: dict[str, Any] = {"add_generation_prompt": True, **tokenizer.named_tokens}
        self._variables |= file.variables
        # Not apply_chat_template, which would take a client's variables for its own arguments.
        self._render_jinja = partial(render_jinja_template, chat_template=file.jinja)
        try:
            self._can = probe(self._render, media_texts)
        except ValueError as fault:
            raise StartupError(
                f"The chat template in {self.path} cannot render a user's message: "
                f"{fault}. Mend it, or give another with --chat-template."
            ) from None
        self.tool_format, self._tool_prompt = choose_format(
            self._can.written_call, self._can.any_role, tokenizer.token_id
        )

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """The prompt, in which all that the client wrote is escaped. Tools are a variable."""
        try:
            variables = _map_strings(self._tokenizer.escape, variables)
            messages = list(map(self._escaped, messages))
            messages = self._adapted(messages, variables.get("tools"))
            return self._render(list(map(self._turn, messages)), variables)
        except Exception as error:  # a template is a program, and may raise anything
            reason = str(error).replace(ESCAPE_MARKER, "")  # it may quote the escaped messages
            raise InvalidValue(
                f"The model's chat template refused these messages: {reason:.500}", "messages"
            ) from None

    def sample(self) -> str:
        """A short conversation, as far as the template will render it."""
        for roles in (("system", "user", "assistant", "user"), ("user", "assistant", "user")):
            with suppress(InvalidValue):
                return self.render([Message(role, ("Hi",), "") for role in roles], {})
        return ""

    def _render(self, conversation: list[Turn], variables: dict[str, Any]) -> str:
        texts, _ = self._render_jinja([conversation], **self._variables | variables)
        return texts[0]

    def _escaped(self, message: Message) -> Message:
        # An assistant's earlier <think> or <tool_call> was a token when the model wrote it.
        escape = partial(self._tokenizer.escape, only_special=message.role == "assistant")
        fields = _map_strings(escape, message.fields)
        if calls := message.fields.get("tool_calls"):
            parsed = list(map(_with_parsed_arguments, calls))
            fields["tool_calls"] = _map_strings(self._tokenizer.escape, parsed)
        return replace(message, parts=tuple(_map_strings(escape, message.parts)), fields=fields)

    def _adapted(self, messages: list[Message], tools: list[Any] | None) -> list[Message]:
        can, prompt = self._can, self._tool_prompt
        if tools and not can.tools:
            messages = prompt.with_tools(messages, tools, can.default_system)
        if not can.tool_calls:
            messages = [prompt.with_calls(m) if "tool_calls" in m.fields else m for m in messages]
        if not can.tool_results:
            messages = prompt.with_results(messages)
        return [
            replace(message, role="user")
            if message.role == "system" and not (can.later_system if index else can.first_system)
            else message
            for index, message in enumerate(messages)
        ]

    def _turn(self, message: Message) -> Turn:
        parts = message.parts or ("",)
        only_text = len(parts) == 1 and isinstance(parts[0], str)
        if self._can.parts and not (only_text and self._can.strings):
            content = [self._part(part, message) for part in parts]
        else:
            runs = itertools.groupby(parts, lambda part: isinstance(part, str))
            content = "".join(("\n" * is_text).join(map(self._text, run)) for is_text, run in runs)
        return {"role": message.role, "content": content, **message.fields}

    def _part(self, part: Part, message: Message) -> dict[str, str]:
        if isinstance(part, str) or self._renders_as_text(part.kind, message):
            return {"type": "text", "text": self._text(part)}
        return {"type": part.kind}

    def _renders_as_text(self, kind: str, message: Message) -> bool:
        if (message.role, kind) == ("user", "image"):  # start-up checks that these are rendered
            return message.typed_placeholders and self._can.breaks_line_after_image
        return (message.role, kind) not in self._can.media

    def _text(self, part: Part) -> str:
        return part if isinstance(part, str) else self._media_texts[part.kind]


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Clients send a call's arguments as JSON text, and templates expect an object."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            with suppress(msgspec.DecodeError, RecursionError):
                arguments = msgspec.json.decode(text or "{}", type=dict)
                _map_strings(str, arguments)  # raises if nested too deeply, and it stays text
                return call | {"function": function | {"arguments": arguments}}
    return call


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return {_map_strings(function, k): _map_strings(function, v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(function, item) for item in value]
    return value
