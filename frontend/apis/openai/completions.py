"""The routes that generate."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar, Unpack

from msgspec.structs import astuple

from ...async_engine import AsyncEngine
from ...errors import InvalidValue, ModelNotFound, RequestError
from ...http.exchange import Exchange
from ...outputs import Usage
from ...params.options import RequestOptions
from ...prompts import Dropped
from ...requests.generation import Generation, interleave, join
from .requests import (
    ChatBatchRequest,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    TokenizeRequest,
    options_of,
    parse,
)
from .responses import ChatFormat, CompletionFormat, Format, Json

CHAT_PATH, TEXT_PATH = "/v1/chat/completions", "/v1/completions"
CHAT_BATCH_PATH, TOKENIZE_PATH = f"{CHAT_PATH}/batch", "/tokenize"
REQUESTS: dict[str, type[ChatRequest | ChatBatchRequest | CompletionRequest]] = {
    CHAT_PATH: ChatRequest,
    CHAT_BATCH_PATH: ChatBatchRequest,
    TEXT_PATH: CompletionRequest,
}
# Of one list: enough to overlap fetches, and few enough that none waits long for image memory.
PROMPTS_BUILT_AT_ONCE = 8

Counts = TypeVar("Counts", Usage, Dropped)


class Completions:
    def __init__(self, engine: AsyncEngine, model_names: list[str]) -> None:
        self._engine = engine
        self.model_names = model_names or [engine.config.model]

    def served_name(self, requested: str | None) -> str:
        if requested and requested not in self.model_names:
            raise ModelNotFound(
                f"The model {requested[:200]!r} is not served here. "
                f"Use {' or '.join(map(repr, self.model_names))}.",
                "model",
            )
        return requested or self.model_names[0]

    async def serve(self, path: str, exchange: Exchange) -> None:
        async def handle(body: dict[str, Any]) -> None:
            async with self._open(path, body, {}) as (request, form, generations):
                if request.stream:
                    await exchange.stream(_chunks(generations, form, request.include_usage))
                else:
                    await exchange.respond(await _whole(generations, form))

        await self._traced(exchange, handle)

    async def answer(
        self, path: str, body: dict[str, Any], request_id: str, **options: Unpack[RequestOptions]
    ) -> Json:
        """The whole response to a body, as for a line of a batch file."""
        with self._engine.monitor.serving(request_id):
            async with self._open(path, body, options) as (_, form, generations):
                return await _whole(generations, form)

    async def tokenize(self, exchange: Exchange) -> None:
        async def handle(body: dict[str, Any]) -> None:
            request = parse(body, TokenizeRequest)
            self.served_name(request.model)
            images, options = request.images or [], options_of(request)
            options["truncation"] = "disabled"
            await exchange.respond(
                await self._engine.tokenize(request.content(), images=images, **options)
            )

        await self._traced(exchange, handle)

    async def _traced(
        self, exchange: Exchange, handle: Callable[[dict[str, Any]], Awaitable[None]]
    ) -> None:
        with self._engine.monitor.serving(exchange.request_id) as trace:
            await exchange.handle_json(handle, receiving=trace.during("fetch"))

    @asynccontextmanager
    async def _open(
        self, path: str, body: dict[str, Any], overrides: RequestOptions
    ) -> AsyncGenerator[tuple[GenerationRequest, Format, list[Generation]]]:
        """Admits every prompt before the first byte."""
        request = parse(body, REQUESTS[path])
        model, params = self.served_name(request.model), request.params()
        options: Any = {**options_of(request), **overrides}
        if isinstance(request, CompletionRequest):
            form, field, prompts = CompletionFormat(model), "prompt", request.prompts()
            options["images"], opener = request.images or [], self._engine.open_prompt
        else:
            form, field, opener = ChatFormat(model), "messages", self._engine.open_chat
            prompts = [request.messages] if isinstance(request, ChatRequest) else request.messages
        self._check_size(len(prompts), params.n or 1, field)

        def admit(prompt: Any) -> Awaitable[Generation]:
            return stack.enter_async_context(opener(prompt, params, **options))

        async with AsyncExitStack() as stack:
            if len(prompts) > 1 or isinstance(request, ChatBatchRequest):
                yield request, form, await _admit_list(admit, prompts, field)
            else:
                yield request, form, [await admit(prompts[0])]

    def _check_size(self, prompts: int, choices: int, field: str) -> None:
        """A list that would overfill even an empty queue must not be told to try again."""
        if prompts > 1 and prompts * choices > (limit := self._engine.config.max_queued_requests):
            raise InvalidValue(
                f"The request asks for {prompts * choices} answers, and the server holds {limit} "
                "at once. Split it, use /v1/batches, or raise --max-queued-requests.",
                field,
            )


async def _admit_list(
    admit: Callable[[Any], Awaitable[Generation]], prompts: Sequence[Any], field: str
) -> list[Generation]:
    places = asyncio.Semaphore(PROMPTS_BUILT_AT_ONCE)

    async def admit_one(index: int) -> Generation:
        try:
            async with places:
                return await admit(prompts[index])
        except RequestError as error:
            if not (error.param and error.param.startswith(field)):
                raise
            place = f"{field}[{index}]"
            param = place + error.param.removeprefix(field)
            raise type(error)(f"In {place}: {error.message}", param) from None

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(admit_one(index)) for index in range(len(prompts))]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def _whole(generations: list[Generation], form: Format) -> Json:
    answers = await join(interleave(generations), len(generations) * generations[0].choices)
    return form.whole(answers, _usage(generations), _dropped(generations))


async def _chunks(
    generations: list[Generation], form: Format, include_usage: bool
) -> AsyncGenerator[Json]:
    choices = generations[0].choices
    for index in range(len(generations) * choices):
        yield form.opening_chunk(index, generations[index // choices].dropped)
    async for delta in interleave(generations):
        for chunk in form.chunks(delta):
            yield chunk
    if include_usage:
        yield form.usage_chunk(_usage(generations))


def _usage(generations: list[Generation]) -> Usage:
    return _total([generation.usage for generation in generations])


def _dropped(generations: list[Generation]) -> Dropped | None:
    losses = [generation.dropped for generation in generations if generation.dropped]
    return _total(losses) if losses else None


def _total(counts: list[Counts]) -> Counts:
    return type(counts[0])(*map(sum, zip(*map(astuple, counts), strict=True)))
