"""The options that a request takes beside its SamplingParams.

Each is declared once, here. It is then a keyword in Python and, unless it is declared in `Options`
itself, a field of the HTTP API.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypedDict

import msgspec
from blake3 import blake3
from msgspec import Meta, Struct

from ..errors import InvalidValue
from .tool_choice import MAX_TOOLS, Tool, ToolChoice, ToolUse, choose_tools
from .validation import convert, without_numpy

UNSET_IF_EMPTY = ("truncation", "mm_processor_kwargs", "media_io_kwargs", "chat_template_kwargs")

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
LITELLM_EFFORTS = {"disable": "none", "default": None}


class PromptFields(Struct, frozen=True, kw_only=True):
    """For chats and raw prompts alike. None means the engine's own setting."""

    truncation: Literal["disabled", "auto"] | None = None
    literal_placeholders: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None  # the BOS token; by default, only for a raw prompt
    cache_salt: str | None = None  # requests with different salts share no cached prefix or image
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None  # the lowest goes first


class ChatFields(PromptFields, frozen=True, kw_only=True):
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    # These go to the chat template, which may have no use for them.
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool | None = None
    documents: list[dict[str, Any]] | None = None
    enable_thinking: bool | None = None  # by default, any reasoning_effort but "none" enables it
    reasoning_effort: ReasoningEffort | Literal["disable", "default"] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None

    @property
    def shown_tools(self) -> list[Tool] | None:
        """Those that go into the prompt. A model that sees tools calls them, allowed or not."""
        if self.tool_choice == "none" or not self.tools:
            return None
        return [tool if "type" in tool else {"type": "function", **tool} for tool in self.tools]

    def template_variables(self) -> dict[str, Any]:
        """What the request tells the chat template. `chat_template_kwargs` has the last word."""
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidValue(
                "continue_final_message leaves the last message open, and add_generation_prompt "
                "starts a new one. Set only one of them to true.",
                "continue_final_message",
            )
        thinks = self.enable_thinking
        effort = LITELLM_EFFORTS.get(self.reasoning_effort or "", self.reasoning_effort)
        if thinks is None and effort:
            thinks = effort != "none"
        variables = {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "documents": self.documents,
            "enable_thinking": thinks,
            "reasoning_effort": effort,
            "verbosity": self.verbosity,
        }
        given = {name: value for name, value in variables.items() if value is not None}
        given |= self.chat_template_kwargs or {}
        if given.get("continue_final_message"):
            given["add_generation_prompt"] = False
        return given | {"tools": self.shown_tools}

    def tool_use(self) -> ToolUse:
        return choose_tools(self.tools, self.tool_choice, self.parallel_tool_calls)


class Options(ChatFields, frozen=True, kw_only=True):
    """Adds the options that Python callers may set, and HTTP clients may not."""

    trusted: bool = True  # False for other people's input: its media cannot be any local path
    background: bool = False  # low priority: admitted last, and preempted first
    adapter: str | None = None  # one of `lora_modules`, which an HTTP client names as its model

    @property
    def salt(self) -> bytes:
        """What every cache key has of `cache_salt` and the adapter; empty if there is neither."""
        texts = [self.cache_salt or "", self.adapter or ""]
        return blake3(ascii(texts).encode()).digest() if any(texts) else b""

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        if unknown := keywords.keys() - cls.__struct_fields__:
            raise TypeError(
                f"Unknown option {min(unknown)}. Sampling options go in SamplingParams."
            )
        # Programs write False or an empty value for "not set", and 0, 1 or None for a switch.
        plain = without_numpy(dict(keywords), depth=3)
        values = {k: v for k, v in plain.items() if v or k not in UNSET_IF_EMPTY}
        for name, loose in [("trusted", (None, 0, 1)), ("literal_placeholders", (0, 1))]:
            if name in values and values[name] in loose:
                values[name] = bool(values[name])
        return convert(values, cls)


# The same keywords as TypedDicts, for programs that annotate their own **options.
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Options)}
_TOOL_FIELDS = set(ChatFields.__struct_fields__) - set(PromptFields.__struct_fields__)
_RAW_TYPES = {name: kind for name, kind in _TYPES.items() if name not in _TOOL_FIELDS}
ChatOptions = TypedDict("ChatOptions", _TYPES, total=False)  # pyright: ignore[reportArgumentType]
RequestOptions = TypedDict("RequestOptions", _RAW_TYPES, total=False)  # pyright: ignore[reportArgumentType]
