"""The bodies of the Responses API. They are both what is sent and what OpenAPI describes."""

from typing import Any, Literal

from msgspec import Struct

Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Any] = []
    logprobs: list[Any] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class Item(Struct):
    id: str
    status: Status


class OutputMessage(Item, tag="message"):
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Item, tag="reasoning"):
    content: list[ReasoningText]
    summary: list[Any] = []


class FunctionCallItem(Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str


OutputItem = OutputMessage | ReasoningItem | FunctionCallItem


class CacheDetails(Struct):
    cached_tokens: int
    image_tokens: int
    cache_write_tokens: int = 0


class ReasoningDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: CacheDetails
    output_tokens: int
    output_tokens_details: ReasoningDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens", "repetition"]


class ResponseError(Struct):
    code: str
    message: str


class Response(Struct, tag_field="object", tag="response", kw_only=True):
    id: str
    created_at: int
    model: str
    status: Status | Literal["failed"] = "in_progress"
    completed_at: int | None = None
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    incomplete_details: IncompleteDetails | None = None
    error: ResponseError | None = None
    truncated: dict[str, int] | None = None
    # The rest repeat the request.
    instructions: str | None
    previous_response_id: str | None
    store: bool
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[Any]
    tool_choice: Any
    parallel_tool_calls: bool
    text: Any
    reasoning: Any
    truncation: str | None
    metadata: dict[str, Any]


class DeletedResponse(Struct, tag_field="object", tag="response"):
    id: str
    deleted: bool = True


class InputTokens(Struct, tag_field="object", tag="response.input_tokens"):
    input_tokens: int


class InputPart(Struct, omit_defaults=True):
    type: Literal["input_text", "output_text", "input_image", "input_file"]
    text: str | None = None
    image_url: str | None = None
    detail: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    file_id: str | None = None


class InputItem(Struct, omit_defaults=True):
    """For /openapi.json only. Which fields an item needs depends on its type."""

    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "item_reference"
    ] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[InputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[InputPart] | None = None
