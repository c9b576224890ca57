"""The bodies of requests. Their options are declared in params/options.py, and listed here."""

from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import asdict

from ...errors import InvalidValue, UnsupportedParameter
from ...params.options import ChatFields, Options, PromptFields
from ...params.sampling import Alternatives, PositiveCount, SamplingFields, SamplingParams
from ...params.structured import StructuredOutputs
from ...params.validation import convert, log_ignored
from ...prompts import ChatInput, PromptInput, RawInput, text_or_chat

# The prompt builder validates messages; message_schema.py describes them under this name.
UnvalidatedMessage = Annotated[
    Any, Meta(extra_json_schema={"$ref": "#/components/schemas/Message"})
]
Conversation = list[UnvalidatedMessage]


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class GenerationBody(SamplingFields, frozen=True, kw_only=True):
    INPUT_FIELD: ClassVar[str]
    OPTIONS: ClassVar[tuple[str, ...]]  # the fields of `Options` that it may set
    # Fields that would change the answer but are not implemented, with their harmless values.
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "best_of": [1],
        "echo": [False],
        "guided_whitespace_pattern": [],
        "prompt_logprobs": [],
        "use_beam_search": [False],
        "truncate_prompt_tokens": [],
        "include_stop_str_in_output": [False],
        "skip_special_tokens": [True],
    }

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _params(self, **others: Any) -> SamplingParams:
        shared = {name: getattr(self, name) for name in SamplingFields.__struct_fields__}
        return SamplingParams(**shared | others)


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    INPUT_FIELD = "messages"
    OPTIONS = ChatFields.__struct_fields__
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = GenerationBody.UNSUPPORTED | {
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
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = GenerationBody.UNSUPPORTED | {
        "add_special_tokens": [True],
        "prompt_embeds": [],
        "suffix": [""],
    }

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

    def input(self) -> PromptInput:
        if self.prompt is None and self.messages is not None:
            return text_or_chat(self.messages, self.images or [])
        if self.prompt is not None and self.messages is None:
            return RawInput(self.prompt, self.images or [])
        raise InvalidValue("Send either messages or a prompt.", "messages")


Body = TypeVar("Body", bound=GenerationBody | TokenizeRequest)


def parse_body(body: dict[str, Any], kind: type[Body], caller: Options) -> tuple[Body, Options]:
    """The body's own fields, and its options laid over those of `caller`."""
    for name in body.keys() - kind.__struct_fields__ - set(kind.OPTIONS):
        if name not in kind.UNSUPPORTED:
            log_ignored("request", [name])
        elif body[name] is not None and body[name] not in kind.UNSUPPORTED[name]:
            raise _unsupported(name)
    if isinstance(outputs := body.get("structured_outputs"), dict):
        for name in outputs.keys() - StructuredOutputs.__optional_keys__:
            if outputs[name]:
                raise _unsupported(f"structured_outputs.{name[:64]}")
    options = asdict(caller) | {name: body[name] for name in kind.OPTIONS if name in body}
    return convert(body, kind, string_keys=True), convert(options, Options)


def _unsupported(name: str) -> UnsupportedParameter:
    return UnsupportedParameter(f"{name} is not supported. Leave it out.", name)
