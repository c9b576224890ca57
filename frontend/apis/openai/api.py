"""OpenAI's dialect: parses a body into a request for the engine, and a writer for its response."""

from typing import Any, Self

import msgspec
from msgspec.structs import replace

from ...async_engine import AsyncEngine
from ...errors import InvalidValue, ModelNotFound, UnsupportedParameter
from ...params.options import Options
from ...prompts import PromptInput
from ...requests.request import GenerationRequest
from ...telemetry.trace import RequestTrace
from .bodies import (
    ChatBatchRequest,
    ChatRequest,
    CompletionRequest,
    GenerationBody,
    TokenizeRequest,
    parse_body,
)
from .writers import ChatWriter, ResponseWriter, TextWriter

CHAT_PATH, TEXT_PATH = "/v1/chat/completions", "/v1/completions"
CHAT_BATCH_PATH, TOKENIZE_PATH = f"{CHAT_PATH}/batch", "/tokenize"
BODIES: dict[str, type[ChatRequest | ChatBatchRequest | CompletionRequest]] = {
    CHAT_PATH: ChatRequest,
    CHAT_BATCH_PATH: ChatBatchRequest,
    TEXT_PATH: CompletionRequest,
}
REMOTE_CLIENT = Options(trusted=False)


class OpenAIApi:
    def __init__(self, engine: AsyncEngine, model_names: list[str]) -> None:
        self._engine = engine
        self.model_names = model_names or [engine.config.model]

    def with_names(self, model_names: list[str]) -> Self:
        return type(self)(self._engine, model_names)

    def served_name(self, requested: str | None) -> str:
        if requested and requested not in self.model_names:
            raise ModelNotFound(
                f"The model {requested[:200]!r} is not served here. "
                f"Use {' or '.join(map(repr, self.model_names))}.",
                "model",
            )
        return requested or self.model_names[0]

    def parse(
        self, path: str, body: dict[str, Any], trace: RequestTrace, caller: Options = REMOTE_CLIENT
    ) -> tuple[GenerationRequest, ResponseWriter]:
        """`caller` supplies the options that a body cannot set."""
        parsed, options = parse_body(body, BODIES[path], caller)
        model, params, inputs = self.served_name(parsed.model), parsed.params(), parsed.inputs()
        self._check_size(len(inputs), params.n or 1, parsed.INPUT_FIELD)
        self._check_thinking_budget(parsed)
        is_list = len(inputs) > 1 or isinstance(parsed, ChatBatchRequest)
        list_field = parsed.INPUT_FIELD if is_list else None
        writer = TextWriter if isinstance(parsed, CompletionRequest) else ChatWriter
        return (
            GenerationRequest(inputs, params, options, trace, list_field),
            writer(model, bool(parsed.stream), parsed.include_usage, parsed.extras),
        )

    def parse_tokenize(self, body: dict[str, Any]) -> tuple[PromptInput, Options]:
        parsed, options = parse_body(body, TokenizeRequest, REMOTE_CLIENT)
        self.served_name(parsed.model)
        return parsed.input(), replace(options, truncation="disabled")

    async def answer(
        self, path: str, body: dict[str, Any], request_id: str, caller: Options = REMOTE_CLIENT
    ) -> dict[str, Any]:
        """The whole response to a body, as plain JSON values, for a line of a batch file."""
        with self._engine.monitor.serving(request_id) as trace:
            request, writer = self.parse(path, body, trace, caller)
            async with self._engine.processor.submit(request) as generations:
                del body, request  # so that their images are freed
                return msgspec.to_builtins(await writer.whole(generations))

    def _check_thinking_budget(self, body: GenerationBody) -> None:
        """A budget is not enforced, so only one that cannot be reached is accepted."""
        if (budget := body.thinking_token_budget) is None or budget < 0:
            return
        processor = self._engine.processor
        longest = body.max_completion_tokens or body.max_tokens or processor.max_model_len
        if budget < longest and processor.prompts.format.may_reason:
            raise UnsupportedParameter(
                "thinking_token_budget is not supported. Leave it out, and use max_tokens or "
                "reasoning_effort.",
                "thinking_token_budget",
            )

    def _check_size(self, prompts: int, n: int, field: str) -> None:
        """A list that would overfill even an empty queue gets a 400, not a 429."""
        if prompts > 1 and prompts * n > (limit := self._engine.config.max_queued_requests):
            raise InvalidValue(
                f"The request asks for {prompts * n} answers, and the server holds {limit} "
                "at once. Split it, use /v1/batches, or raise --max-queued-requests.",
                field,
            )
