"""The fields of each request."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from msgspec import Meta, Struct

from ...errors import InvalidValue, UnsupportedParameter
from ...params.options import ChatOptions
from ...params.sampling import Alternatives, PositiveCount, SamplingFields, SamplingParams
from ...params.structured import StructuredOutputs
from ...params.tool_choice import ToolChoice, Tools
from ...params.validation import convert, log_ignored

# The prompt builder checks messages; /openapi.json describes them under this name.
Message = Annotated[Any, Meta(extra_json_schema={"$ref": "#/components/schemas/Message"})]
Conversation = list[Message]


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class GenerationRequest(SamplingFields, frozen=True, kw_only=True):
    # Fields that would change the answer, with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "best_of": [1],
        "echo": [False],
        "guided_whitespace_pattern": [],
        "prompt_logprobs": [],
        "use_beam_search": [False],
        "bad_words": [[]],
        "allowed_token_ids": [],
        "truncate_prompt_tokens": [],
        "include_stop_str_in_output": [False],
        "skip_special_tokens": [True],
    }

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    truncation: Literal["disabled", "auto"] | None = None
    literal_placeholders: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _params(self, **others: Any) -> SamplingParams:
        shared = {name: getattr(self, name) for name in SamplingFields.__struct_fields__}
        return SamplingParams(**shared | others)


class ChatFields(GenerationRequest, frozen=True, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = GenerationRequest.UNSUPPORTED | {
        "add_special_tokens": [False],
        "add_generation_prompt": [True],
        "audio": [],
        "chat_template": [],
        "continue_final_message": [False],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "modalities": [["text"]],
        "web_search_options": [],
    }

    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_completion_tokens: PositiveCount | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidValue("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._params(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )


class ChatRequest(ChatFields, frozen=True, kw_only=True):
    """Answer a conversation."""

    messages: Conversation


class ChatBatchRequest(ChatFields, frozen=True, kw_only=True):
    """Answer each conversation of a list."""

    messages: Annotated[list[Conversation], Meta(min_length=1)]


class CompletionRequest(GenerationRequest, frozen=True, kw_only=True):
    """Continue a raw prompt, or each of a list."""

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = GenerationRequest.UNSUPPORTED | {
        "add_special_tokens": [True],
        "prompt_embeds": [],
        "suffix": [""],
    }

    prompt: str | list[Any]
    images: list[str] | None = None
    logprobs: Alternatives | None = None

    def params(self) -> SamplingParams:
        return self._params(logprobs=self.logprobs)

    def prompts(self) -> list[str | list[int]]:
        """OpenAI's four forms: a text, token ids, or a list of either."""
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = [self.prompt] if single else self.prompt
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise InvalidValue("prompt must be a text, token ids, or a list of either.", "prompt")
        if self.images and len(prompts) > 1:
            raise InvalidValue("With images, send one prompt at a time.", "images")
        return list(prompts)


class TokenizeRequest(Struct, frozen=True, kw_only=True):
    """Count the tokens of messages, or of a raw prompt and its images."""

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "add_generation_prompt": [True],
        "chat_template": [],
        "continue_final_message": [False],
        "return_token_strs": [False],
    }

    model: str | None = None
    messages: Conversation | None = None
    prompt: str | None = None
    images: list[str] | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    literal_placeholders: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def content(self) -> str | Conversation:
        if self.prompt is None and self.messages is not None:
            return self.messages
        if self.prompt is not None and self.messages is None:
            return self.prompt
        raise InvalidValue("Send either messages or a prompt.", "messages")


Request = TypeVar("Request", bound=GenerationRequest | TokenizeRequest)


def parse(body: dict[str, Any], kind: type[Request]) -> Request:
    for name in body.keys() - kind.__struct_fields__:
        if name not in kind.UNSUPPORTED:
            log_ignored("request", [name])
        elif body[name] is not None and body[name] not in kind.UNSUPPORTED[name]:
            raise _unsupported(name)
    if isinstance(outputs := body.get("structured_outputs"), dict):
        for name in outputs.keys() - StructuredOutputs.__optional_keys__:
            if outputs[name]:
                raise _unsupported(f"structured_outputs.{name[:64]}")
    return convert(body, kind, string_keys=True)


def options_of(request: GenerationRequest | TokenizeRequest) -> ChatOptions:
    names = ChatOptions.__optional_keys__.intersection(request.__struct_fields__)
    return ChatOptions(**{name: getattr(request, name) for name in names}, trusted=False)


def _unsupported(name: str) -> UnsupportedParameter:
    return UnsupportedParameter(f"{name} is not supported. Leave it out.", name)
