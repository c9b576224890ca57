"""The bodies of chat and text completions. They are both what is sent and what OpenAPI describes.

A field that is UNSET is left out of the JSON. A struct's tag is its `object` field.
"""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from ...outputs import FinishReason
from ...prompts import Dropped

TokenIds = list[int] | UnsetType  # with return_token_ids


class PromptTokensDetails(Struct):
    cached_tokens: int
    image_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class Envelope(Struct, tag_field="object"):
    id: str
    created: int
    model: str


# Chat completions


class FunctionCall(Struct):
    name: str
    arguments: str


class MessageToolCall(Struct, tag_field="type", tag="function"):
    id: str
    function: FunctionCall


class DeltaToolCall(MessageToolCall):
    index: int


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class AssistantMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | UnsetType = UNSET  # vLLM's name, and below its older one and LMDeploy's
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[MessageToolCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    token_ids: TokenIds = UNSET
    prompt_token_ids: TokenIds = UNSET  # only with a list of conversations


class ChatCompletion(Envelope, tag="chat.completion"):
    choices: list[ChatChoice]
    usage: CompletionUsage
    truncated: Dropped | UnsetType = UNSET
    prompt_token_ids: TokenIds = UNSET


class ChatDelta(Struct, kw_only=True):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[DeltaToolCall] | UnsetType = UNSET


class ChatChunkChoice(Struct):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None = None
    finish_reason: FinishReason | None = None
    token_ids: TokenIds = UNSET


class ChatCompletionChunk(Envelope, tag="chat.completion.chunk"):
    choices: list[ChatChunkChoice]
    usage: CompletionUsage | UnsetType = UNSET
    truncated: Dropped | UnsetType = UNSET
    prompt_token_ids: TokenIds = UNSET


# Text completions


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class TextChoice(Struct):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason
    token_ids: TokenIds = UNSET
    prompt_token_ids: TokenIds = UNSET


class Completion(Envelope, tag="text_completion"):
    choices: list[TextChoice]
    usage: CompletionUsage
    truncated: Dropped | UnsetType = UNSET


class TextChunkChoice(Struct):
    index: int
    text: str
    logprobs: TextLogprobs | None = None
    finish_reason: FinishReason | None = None
    token_ids: TokenIds = UNSET
    prompt_token_ids: TokenIds = UNSET


class CompletionChunk(Envelope, tag="text_completion"):
    choices: list[TextChunkChoice]
    usage: CompletionUsage | UnsetType = UNSET
    truncated: Dropped | UnsetType = UNSET


class Detokenized(Struct):
    prompt: str
