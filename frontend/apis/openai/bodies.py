"""The bodies of requests for chat and text completions, and for tokens."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from ...errors import InvalidValue
from ...params.options import ChatFields, PromptFields
from ...params.sampling import Alternatives, SamplingParams
from ...prompts import ChatInput, PromptInput, RawInput, text_or_chat
from ..bodies import GenerationBody
from ..verdicts import CHAT, TEXT, TOKENIZE
from .writers import Extras

# The prompt builder validates messages; message_schema.py describes them under this name.
UnvalidatedMessage = Annotated[
    Any, Meta(extra_json_schema={"$ref": "#/components/schemas/Message"})
]
Conversation = list[UnvalidatedMessage]


class CompletionsBody(GenerationBody, frozen=True, kw_only=True):
    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def extras(self) -> Extras:
        continuous = self.stream_options and self.stream_options.continuous_usage_stats
        return Extras(
            token_ids=bool(self.return_token_ids),
            tokens_as_ids=bool(self.return_tokens_as_token_ids),
            continuous_usage=self.include_usage and bool(continuous),
        )


class ChatBody(CompletionsBody, frozen=True, kw_only=True):
    INPUT_FIELD = "messages"
    OPTIONS = ChatFields.__struct_fields__
    ROUTE = CHAT

    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidValue("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._params(logprobs=(self.top_logprobs or 0) if self.logprobs else None)


class ChatRequest(ChatBody, frozen=True, kw_only=True):
    """Answer a conversation."""

    messages: Conversation

    def inputs(self) -> list[PromptInput]:
        return [ChatInput(self.messages)]


class ChatBatchRequest(ChatBody, frozen=True, kw_only=True):
    """Answer each conversation of a list."""

    messages: Annotated[list[Conversation], Meta(min_length=1)]

    def inputs(self) -> list[PromptInput]:
        return [ChatInput(messages) for messages in self.messages]


class CompletionRequest(CompletionsBody, frozen=True, kw_only=True):
    """Continue a raw prompt, or each of a list."""

    INPUT_FIELD = "prompt"
    OPTIONS = PromptFields.__struct_fields__
    ROUTE = TEXT

    prompt: str | list[Any]
    images: list[str] | None = None
    logprobs: Alternatives | None = None

    def params(self) -> SamplingParams:
        return self._params(logprobs=self.logprobs)

    def inputs(self) -> list[PromptInput]:
        """OpenAI's four forms: a text, token ids, or a list of either."""
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = [self.prompt] if single else self.prompt
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise InvalidValue("prompt must be a text, token ids, or a list of either.", "prompt")
        if self.images and len(prompts) > 1:
            raise InvalidValue("With images, send one prompt at a time.", "images")
        return [RawInput(prompt, self.images or []) for prompt in prompts]


class TokenizeRequest(Struct, frozen=True, kw_only=True):
    """Count the tokens of messages, or of a raw prompt and its images."""

    OPTIONS: ClassVar[tuple[str, ...]] = tuple(
        name
        for name in ChatFields.__struct_fields__
        if name not in ("truncation", "parallel_tool_calls")  # neither affects a count
    )
    ROUTE: ClassVar[set[str]] = TOKENIZE

    model: str | None = None
    messages: Conversation | None = None
    prompt: str | None = None
    images: list[str] | None = None

    def input(self) -> PromptInput:
        if self.prompt is None and self.messages is not None:
            return text_or_chat(self.messages, self.images or [])
        if self.prompt is not None and self.messages is None:
            return RawInput(self.prompt, self.images or [])
        raise InvalidValue("Send either messages or a prompt.", "messages")


class DetokenizeRequest(Struct, frozen=True, kw_only=True):
    """Turn token ids into text."""

    OPTIONS: ClassVar[tuple[str, ...]] = ()
    ROUTE: ClassVar[set[str]] = TOKENIZE

    tokens: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=1 << 20)]
    model: str | None = None
