"""The bodies of requests. Their options are declared in params/options.py, and listed here."""

from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import asdict

from ...errors import InvalidValue
from ...params.options import ChatFields, Options, PromptFields
from ...params.sampling import Alternatives, NgramSize, SamplingFields, SamplingParams
from ...params.structured import StructuredOutputs
from ...params.validation import convert
from ...prompts import ChatInput, PromptInput, RawInput, text_or_chat
from .verdicts import CHAT, TEXT, TOKENIZE, check_undeclared
from .writers import Extras

# The prompt builder validates messages; message_schema.py describes them under this name.
UnvalidatedMessage = Annotated[
    Any, Meta(extra_json_schema={"$ref": "#/components/schemas/Message"})
]
Conversation = list[UnvalidatedMessage]


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ExtraArguments(Struct, frozen=True):
    no_repeat_ngram_size: NgramSize | None = None  # where MinerU sends it


# Clients that always send these leave them empty.
UNSET_IF_EMPTY = {
    "prediction",
    "vllm_xargs",
    "reasoning_effort",
    "verbosity",
    "documents",
    "media_io_kwargs",
}
NESTED_FIELDS = {
    "stream_options": StreamOptions.__struct_fields__,
    "structured_outputs": StructuredOutputs.__optional_keys__,
    "vllm_xargs": ExtraArguments.__struct_fields__,
}


class GenerationBody(SamplingFields, frozen=True, kw_only=True):
    INPUT_FIELD: ClassVar[str]
    OPTIONS: ClassVar[tuple[str, ...]]  # the fields of `Options` that it may set
    ROUTE: ClassVar[set[str]]

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_tokens_as_token_ids: bool | None = None
    thinking_token_budget: Annotated[int, Meta(ge=-1)] | None = None  # -1 is none
    vllm_xargs: ExtraArguments | None = None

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

    def _params(self, logprobs: int | None) -> SamplingParams:
        shared = {name: getattr(self, name) for name in SamplingFields.__struct_fields__}
        if self.vllm_xargs and self.no_repeat_ngram_size is None:
            shared["no_repeat_ngram_size"] = self.vllm_xargs.no_repeat_ngram_size
        return SamplingParams(**shared, logprobs=logprobs)


class ChatBody(GenerationBody, frozen=True, kw_only=True):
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


class CompletionRequest(GenerationBody, frozen=True, kw_only=True):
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


Body = TypeVar("Body", bound=GenerationBody | TokenizeRequest)


def parse_body(body: dict[str, Any], kind: type[Body], caller: Options) -> tuple[Body, Options]:
    """The body's own fields, and its options laid over those of `caller`."""
    check_undeclared(body, {*kind.__struct_fields__, *kind.OPTIONS}, kind.ROUTE)
    for name, declared in NESTED_FIELDS.items():
        if name in kind.__struct_fields__ and isinstance(body.get(name), dict):
            check_undeclared(body[name], declared, kind.ROUTE, f"{name}.")
    body = {name: value for name, value in body.items() if value or name not in UNSET_IF_EMPTY}
    options = asdict(caller) | {name: body[name] for name in kind.OPTIONS if name in body}
    return convert(body, kind, string_keys=True), convert(options, Options)
