"""The bodies of the Messages API. They are both what is sent and what OpenAPI describes."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from ...prompts import Dropped

StopReason = Literal[
    "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"
]


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Annotated[Any, Meta(extra_json_schema={"type": "object"})]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingDetails(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    input_tokens: int  # without those that were read from the cache
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingDetails
    cache_creation_input_tokens: int = 0


class Reply(Struct, tag="message"):
    id: str
    model: str
    content: list[ContentBlock]
    usage: MessageUsage
    truncated: Dropped | UnsetType = UNSET
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    role: Literal["assistant"] = "assistant"


class TokenCount(Struct):
    input_tokens: int


class Problem(Struct):
    type: str
    message: str


class MessagesError(Struct, tag="error"):
    error: Problem


# The rest are for /openapi.json only. Which fields they need depends on their type.


class Source(Struct, omit_defaults=True):
    type: Literal["base64", "url", "file", "text"]
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    file_id: str | None = None


class InputBlock(Struct, omit_defaults=True):
    type: Literal["text", "image", "document"]
    text: str | None = None
    source: Source | None = None


class TurnBlock(Struct, omit_defaults=True):
    type: Literal["text", "image", "document", "thinking", "tool_use", "tool_result"]
    text: str | None = None
    source: Source | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[InputBlock] | None = None
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[TurnBlock]
