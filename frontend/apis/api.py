"""Parses a body of any dialect into a request for the engine, and a writer for its response."""

from functools import partial
from typing import Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...engine.errors import StartupError
from ..async_engine import AsyncEngine
from ..errors import InvalidValue, ModelNotFound, UnsupportedParameter
from ..params.options import Options
from ..prompts import ChatInput, PromptInput
from ..requests.request import GenerationRequest
from ..telemetry.trace import RequestTrace
from .anthropic.body import MessagesRequest
from .anthropic.writer import MessageWriter
from .bodies import BlocksBody, GenerationBody, parse_body
from .openai.bodies import ChatBatchRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from .openai.embeddings import EmbeddingRequest, EmbeddingWriter
from .openai.responses import Detokenized
from .openai.writers import ChatWriter, TextWriter
from .responses.body import ResponsesRequest
from .responses.items import ItemReader
from .responses.store import ResponseStore
from .responses.writer import ResponsesWriter
from .routes import ROUTES
from .writer import Writer

REMOTE_CLIENT = Options(trusted=False)


class Api:
    def __init__(self, engine: AsyncEngine, model_names: list[str], store_bytes: int = 0) -> None:
        self._engine = engine
        self.model_names = model_names or [engine.config.model]
        self._adapters = [*engine.config.adapter_paths]
        for name in {*self._adapters}.intersection(self.model_names):
            raise StartupError(f"{name} names both the model and an adapter. Rename the adapter.")
        self.responses = ResponseStore(store_bytes)

    def with_names(self, model_names: list[str]) -> Self:
        return type(self)(self._engine, model_names)

    @property
    def served_names(self) -> list[str]:
        return [*self.model_names, *self._adapters]

    def served_name(self, requested: str | None) -> str:
        if requested and requested not in self.served_names:
            raise ModelNotFound(
                f"The model {requested[:200]!r} is not served here. "
                f"Use {' or '.join(map(repr, self.served_names))}.",
                "model",
            )
        return requested or self.model_names[0]

    def parse(
        self, path: str, body: dict[str, Any], trace: RequestTrace, caller: Options = REMOTE_CLIENT
    ) -> tuple[GenerationRequest, Writer]:
        """`caller` supplies the options that a body cannot set."""
        parsed, options = parse_body(body, ROUTES[path].body, caller)
        if (model := self.served_name(parsed.model)) in self._adapters:
            options = replace(options, adapter=model)
        if isinstance(parsed, EmbeddingRequest):
            return self._parse_embedding(parsed, model, options, trace)
        params, inputs = parsed.params(), self._inputs(parsed)
        self._check_size(len(inputs), params.n or 1, parsed.INPUT_FIELD)
        self._check_thinking_budget(parsed)
        is_list = len(inputs) > 1 or isinstance(parsed, ChatBatchRequest)
        list_field = parsed.INPUT_FIELD if is_list else None
        previews_calls = isinstance(parsed, BlocksBody) and bool(parsed.stream)
        request = GenerationRequest(inputs, params, options, trace, list_field, previews_calls)
        return request, self._writer(parsed, model, request)

    async def count(self, path: str, body: dict[str, Any], trace: RequestTrace) -> Struct:
        route = ROUTES[path]
        parsed, options = parse_body(body, route.body, REMOTE_CLIENT)
        self.served_name(parsed.model)
        if isinstance(parsed, TokenizeRequest):
            options = replace(options, truncation="disabled")
            source = parsed.input()
            return await self._engine.processor.count(source, options, trace)
        (source,) = self._inputs(parsed)
        counted = await self._engine.processor.count(source, options, trace)
        return route.reply(input_tokens=counted.count)

    async def detokenize(self, body: dict[str, Any]) -> Detokenized:
        parsed, _ = parse_body(body, DetokenizeRequest, REMOTE_CLIENT)
        self.served_name(parsed.model)
        return Detokenized(await self._engine.processor.detokenize(parsed.tokens))

    async def answer(
        self, path: str, body: dict[str, Any], request_id: str, caller: Options = REMOTE_CLIENT
    ) -> dict[str, Any]:
        """The whole response to a body, as plain JSON values, for a line of a batch file."""
        with self._engine.monitor.serving(request_id) as trace:
            request, writer = self.parse(path, body, trace, caller)
            async with self._engine.processor.submit(request) as generations:
                del body, request  # so that their images are freed
                return msgspec.json.decode(msgspec.json.encode(await writer.whole(generations)))

    def _parse_embedding(
        self, body: EmbeddingRequest, model: str, options: Options, trace: RequestTrace
    ) -> tuple[GenerationRequest, Writer]:
        embedder, items = self._engine.processor.embedder, body.items()
        self._check_size(len(items), 1, "input")
        shape = embedder.shape(body.dimensions, body.normalize)
        request = embedder.request(items, options, trace, None if body.messages else "input")
        return request, EmbeddingWriter(model, shape, body.encoding_format == "base64")

    def _inputs(self, body: Any) -> list[PromptInput]:
        if not isinstance(body, ResponsesRequest):
            return body.inputs()
        earlier = self.responses.conversation(body.previous_response_id)
        reader = partial(ItemReader, body.instructions, earlier)
        return [ChatInput(self.responses.resolve(body.items), reader)]

    def _writer(self, body: Any, model: str, request: GenerationRequest) -> Writer:
        match body, request.inputs[0]:
            case ResponsesRequest(), ChatInput(messages=items):
                return ResponsesWriter(model, body, request.options, [*items], self.responses)
            case MessagesRequest(), _:
                return MessageWriter(model, bool(body.stream), request.params)
        writer = TextWriter if isinstance(body, CompletionRequest) else ChatWriter
        return writer(model, bool(body.stream), body.include_usage, body.extras)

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
