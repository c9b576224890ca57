"""The engine's Python interface. The HTTP server is a layer over it."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any, Self

from ..engine.checkpoint import Checkpoint
from ..engine.config import DEFAULT_MODEL, EngineConfig, parse_options
from ..engine.errors import StartupError
from ..engine.protocol import Limits, Stats
from .errors import EngineUnavailable, InvalidValue, RequestError
from .grammar.checker import GrammarChecker
from .grammar.writer import GrammarWriter
from .media import ImageSource
from .media.opening import FileLocator, no_stored_files
from .outputs import Answer, Delta, Tokenization
from .params.options import Options
from .params.sampling import SamplingParams
from .prompts import ChatInput, PromptBuilder, PromptInput, RawInput, text_or_chat
from .requests.admission import Admission
from .requests.embedding import Embedder, Vector
from .requests.generation import Generation
from .requests.journal import Journal
from .requests.offline_batch import BatchItem, BatchRunner, EmbedItem, Messages, messages_of
from .requests.processor import RequestProcessor
from .requests.replicas import Replicas
from .requests.request import GenerationRequest
from .requests.tasks import all_or_none
from .startup import PreparedModel, prepare
from .telemetry.monitor import Monitor
from .telemetry.stages import showing_stages


class AsyncEngine:
    """Serves one model from child processes. Takes the flags of `vergence serve` as keywords.

    async with AsyncEngine() as engine:
        async for delta in engine.chat(messages):
            print(delta.text, end="")
    """

    # Set by `start`, which also picks the device in `config` and fits its budgets to the host.
    checkpoint: Checkpoint
    limits: Limits

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self.config = parse_options(EngineConfig, {"model": os.fspath(model), **options})
        self.monitor = Monitor(self.config)
        self.locate_file: FileLocator = no_stored_files  # a server sets it, before `start`
        self._admission = Admission(self.config.max_queued_requests, self.config.request_timeout)
        self._admission.refuse_new("The engine has not started. Use `async with AsyncEngine(...)`.")
        self._replicas: Replicas | None = None
        self._loading: asyncio.Task[None] | None = None
        self._supervision: asyncio.Task[Exception] | None = None
        self._resources = AsyncExitStack()  # the thread pools and the frontend's helper processes

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Loads the model. Raises StartupError, with the cause and the fix, if it cannot."""
        if self._replicas or self._loading:
            raise StartupError("This engine has been started before. Make a new AsyncEngine.")
        self._admission.refuse_new("The model is still loading. Try again shortly.")
        self._loading = loading = asyncio.create_task(self._load())
        try:
            await asyncio.wait([loading])
            if loading.cancelled():
                raise StartupError("The engine was closed while it was starting.")
            loading.result()
        except BaseException:
            await self.close()
            raise
        finally:
            self._loading = None

    async def drain(self, timeout_s: float) -> None:
        """Refuses new requests, and waits for the open ones."""
        self._admission.refuse_new("The server is shutting down.")
        await self._admission.wait_until_empty(timeout_s)

    async def close(self) -> None:
        """Fails the open requests with EngineUnavailable, and ends every child process."""
        self._admission.abort_all("The engine was shut down.")
        for task in (self._loading, self._supervision):
            if task:
                task.cancel()
                await asyncio.wait([task])
        if self._replicas:
            await self._replicas.stop()
        await self.monitor.close()
        await self._resources.aclose()

    async def failure(self) -> Exception:
        """Waits until the engine gives up, as after a crash loop, and returns the cause."""
        assert self._supervision, "the engine has not started"
        return await asyncio.shield(self._supervision)

    @property
    def started(self) -> bool:
        return self._supervision is not None

    @property
    def problem(self) -> str | None:
        """Why a new request would be refused or kept waiting for the engine; None if healthy."""
        restarting = self._replicas is not None and not self._replicas.ready
        return self._admission.refusal or ("The engine is restarting." if restarting else None)

    @property
    def processor(self) -> RequestProcessor:
        """Where the HTTP APIs submit their requests. Raises unless the engine accepts them."""
        if refusal := self._admission.refusal:
            raise EngineUnavailable(refusal)
        return self._processor

    @property
    def stats(self) -> Stats:
        return self.monitor.activity.stats

    @property
    def restarts(self) -> int:
        return self.monitor.activity.counts.restarts

    @property
    def ready_replicas(self) -> int:
        return self._replicas.ready if self._replicas else 0

    @property
    def open_requests(self) -> int:
        return len(self._admission)

    async def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        **options: Any,
    ) -> AsyncGenerator[Delta]:
        """Streams the answer to OpenAI-style messages. Leaving the loop cancels the request."""
        async with self.open_chat(messages, params, **options) as generation:
            async for delta in generation:
                yield delta

    async def generate(
        self,
        prompt: str | list[int],
        params: SamplingParams | None = None,
        *,
        images: Sequence[ImageSource] = (),
        **options: Any,
    ) -> AsyncGenerator[Delta]:
        """Streams the continuation of a raw prompt, which has a placeholder for each image."""
        async with self.open_prompt(prompt, params, images=images, **options) as generation:
            async for delta in generation:
                yield delta

    async def batch(
        self,
        items: Iterable[BatchItem] | AsyncIterable[BatchItem],
        params: SamplingParams | None = None,
        **options: Any,
    ) -> list[Answer | RequestError]:
        """The answer to each item, in order; for one that fails, its error.

        An item is a list of messages, a question, or a tuple of a question and its images.
        """
        if isinstance(items, str):
            raise InvalidValue("items must be a list, not one string.", "items")
        # Errors that all items would share are raised once, here.
        if (self.processor.sampling.check(params or SamplingParams()).n or 1) > 1:
            raise InvalidValue("A batch gives one answer an item. Repeat the item instead.", "n")
        (shared := Options.from_keywords(options)).tool_use()
        self.processor.adapter_slot(shared.adapter)

        async def answer(item: BatchItem) -> Answer:
            async with self.open_chat(messages_of(item), params, **options) as generation:
                return (await generation.collect())[0]

        return await self._batches.run(items, answer)

    async def embed(
        self,
        items: Iterable[EmbedItem] | AsyncIterable[EmbedItem],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        **options: Any,
    ) -> list[Vector | RequestError]:
        """The embedding of each item, in order; for one that fails, its error.

        An item is a text, an image, a tuple of a text and its images, or a list of messages.
        """
        if isinstance(items, str):
            raise InvalidValue("items must be a list, not one string.", "items")
        embedder, shared = self.processor.embedder, Options.from_keywords(options)
        shape = embedder.shape(dimensions, normalize)
        self.processor.adapter_slot(shared.adapter)

        async def embed_one(item: EmbedItem) -> Vector:
            content = item if isinstance(item, str) else messages_of(item)
            with self.monitor.request() as trace:
                request = embedder.request([content], shared, trace, None)
                async with self.processor.submit(request) as (generation,):
                    await generation.collect()
                    return shape.vector_of(generation)

        return await self._batches.run(items, embed_one)

    async def tokenize(
        self,
        prompt: str | Messages,
        *,
        images: Sequence[ImageSource] = (),
        **options: Any,
    ) -> Tokenization:
        """The tokens that messages, or a raw prompt and its images, would take."""
        source = text_or_chat(prompt, images)
        with self.monitor.request() as trace:
            return await self.processor.count(source, Options.from_keywords(options), trace)

    def open_chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        **options: Any,
    ) -> AbstractAsyncContextManager[Generation]:
        """Like `chat`, but entering the block admits the request, or raises why not."""
        return self._submit(ChatInput(messages), params, options)

    def open_prompt(
        self,
        prompt: str | list[int],
        params: SamplingParams | None = None,
        *,
        images: Sequence[ImageSource] = (),
        **options: Any,
    ) -> AbstractAsyncContextManager[Generation]:
        """Like `generate`, but entering the block admits the request, or raises why not."""
        return self._submit(RawInput(prompt, images), params, options)

    @asynccontextmanager
    async def _submit(
        self, source: PromptInput, params: SamplingParams | None, keywords: dict[str, Any]
    ) -> AsyncGenerator[Generation]:
        with self.monitor.request() as trace:
            options = Options.from_keywords(keywords)
            request = GenerationRequest([source], params or SamplingParams(), options, trace)
            async with self.processor.submit(request) as (generation,):
                yield generation

    async def _load(self) -> None:
        journal = Journal()
        async with showing_stages() as stages:
            self._replicas = Replicas(self.config, journal, self.monitor)
            preparing = asyncio.to_thread(prepare, self.config, stages)
            _, model = await all_or_none([self._replicas.spawn_early(), preparing])
            assert model
            self.config, self.checkpoint = model.start.config, model.start.checkpoint
            prompts, grammars = self._start_preprocessing(model)
            self.limits = await self._replicas.start(model.start, stages)
            if model.media:
                await model.media.wait_until_started()
        model.prompt_format.limit_items(self.limits.max_item_patches)
        spec = model.start.spec
        self._processor = RequestProcessor(
            self._admission,
            journal,
            prompts,
            model.sampling,
            grammars,
            self.limits.max_model_len,
            [adapter.name for adapter in spec.adapters],
            spec.pooling and Embedder(spec.pooling, spec.decoder.width),
        )
        # Twice a step's worth, so that images are ready in time; half the queue is left to others.
        sequences = self.limits.step_sequences * self.config.data_parallel_size
        window = min(2 * sequences, max(self.config.max_queued_requests // 2, 1))
        self._batches = BatchRunner(window, self.config.request_timeout)
        self._supervision = asyncio.create_task(self._supervise(self._replicas))
        self.monitor.start(self.limits, self.checkpoint.commit)
        self._admission.accept_new()

    def _start_preprocessing(self, model: PreparedModel) -> tuple[PromptBuilder, GrammarWriter]:
        checker = GrammarChecker(model.start.vocabulary)
        self._resources.push_async_callback(checker.close)
        if model.media:
            self._resources.push_async_callback(model.media.close)
            model.media.start(self.locate_file)
        prompts = PromptBuilder(self.config, model.prompt_format, model.media)
        self._resources.callback(prompts.close)
        form = model.prompt_format
        return prompts, GrammarWriter(form.tokenizer, checker, form.tool_format)

    async def _supervise(self, replicas: Replicas) -> Exception:
        try:
            await replicas.run()
        except Exception as error:  # whatever it is, no request may be left waiting
            self._admission.abort_all(f"The engine has stopped. {error}")
            await replicas.stop()
            return error
