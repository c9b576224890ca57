"""The frontend without HTTP."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self, Unpack

from ..engine.checkpoint import Checkpoint
from ..engine.config import DEFAULT_MODEL, EngineConfig, parse_options
from ..engine.errors import StartupError
from ..engine.protocol import Limits, Stats
from .errors import EngineUnavailable, InvalidValue, RequestError
from .grammar.checker import GrammarChecker
from .grammar.writer import GrammarWriter
from .media import ImageSource
from .outputs import Answer, Delta, Tokenization
from .params.options import ChatOptions, RequestOptions, prompt_options
from .params.sampling import SamplingParams
from .params.tool_choice import read_tool_use
from .prompts import Prompt, PromptBuilder, PromptOptions
from .requests.admission import Admission
from .requests.generation import Generation
from .requests.intake import Build, Intake
from .requests.journal import Journal
from .requests.offline_batch import BatchItem, BatchRunner, Messages
from .requests.supervisor import Supervisor
from .startup import prepare
from .telemetry.monitor import Monitor
from .telemetry.stages import showing_stages


class AsyncEngine:
    """Serves one model from child processes. Takes the flags of `vergence serve` as keywords.

    async with AsyncEngine() as engine:
        async for delta in engine.chat(messages):
            print(delta.text, end="")
    """

    # Once started. By then `config` has its device chosen, and its budgets fitted to the host.
    checkpoint: Checkpoint
    limits: Limits

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self.config = parse_options(EngineConfig, {"model": os.fspath(model), **options})
        self.monitor = Monitor(self.config)
        self._admission = Admission(self.config.max_queued_requests, self.config.request_timeout)
        self._checker: GrammarChecker | None = None
        self._prompts: PromptBuilder | None = None
        self._supervisor: Supervisor | None = None
        self._supervision: asyncio.Task[Exception] | None = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Loads the model. Raises StartupError, with the cause and the fix, if it cannot."""
        if self._prompts:
            raise StartupError("This engine has been started before. Make a new AsyncEngine.")
        self._admission.refusal = "The model is still loading. Try again shortly."
        journal = Journal()
        try:
            async with showing_stages() as stages:
                start, prompts, sampling = await asyncio.to_thread(prepare, self.config, stages)
                self._prompts = prompts
                self.config, self.checkpoint = start.config, start.checkpoint
                self._supervisor = Supervisor(start, journal, self.monitor)
                self._checker = GrammarChecker(start.vocabulary)
                await prompts.start()
                self.limits = await self._supervisor.start(stages)
        except BaseException:
            await self.close()
            raise
        grammars = GrammarWriter(prompts.tokenizer, self._checker)
        context = self.limits.max_model_len
        self._intake = Intake(self._admission, journal, prompts, sampling, grammars, context)
        # Twice a step's worth, so that images are ready in time; half the queue is left to others.
        window = min(2 * self.limits.step_sequences, max(self.config.max_queued_requests // 2, 1))
        self._batches = BatchRunner(window, self.config.request_timeout)
        self._supervision = asyncio.create_task(self._supervise(self._supervisor))
        self.monitor.start(self.limits)
        self._admission.refusal = None

    async def drain(self, timeout_s: float) -> None:
        """Refuses new requests, and waits for the open ones."""
        self._admission.refusal = "The server is shutting down."
        await self._admission.wait_until_empty(timeout_s)

    async def close(self) -> None:
        """Fails the open requests with EngineUnavailable, and ends every child process."""
        self._admission.abort_all("The engine was shut down.")
        if self._supervision:
            self._supervision.cancel()
            await asyncio.wait([self._supervision])
        if self._supervisor:
            await self._supervisor.stop()
        await self.monitor.close()
        if self._prompts:
            await self._prompts.close()
        if self._checker:
            await self._checker.close()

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
        restarting = self._supervisor is not None and not self._supervisor.ready
        return self._admission.refusal or ("The engine is restarting." if restarting else None)

    @property
    def stats(self) -> Stats:
        return self.monitor.activity.stats

    @property
    def restarts(self) -> int:
        return self.monitor.activity.counts.restarts

    @property
    def open_requests(self) -> int:
        return len(self._admission)

    async def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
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
        **options: Unpack[RequestOptions],
    ) -> AsyncGenerator[Delta]:
        """Streams the continuation of a raw prompt, which has a placeholder for each image."""
        async with self.open_prompt(prompt, params, images=images, **options) as generation:
            async for delta in generation:
                yield delta

    async def batch(
        self,
        items: Iterable[BatchItem] | AsyncIterable[BatchItem],
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Answer | RequestError]:
        """The answer to each item, in order; for one that fails, its error.

        An item is a list of messages, a question, or a tuple of a question and its images.
        """
        if isinstance(items, str):
            raise InvalidValue("items must be a list, not one string.", "items")
        if (self._ready_intake().sampling.check(params or SamplingParams()).n or 1) > 1:
            raise InvalidValue("A batch gives one answer an item. Repeat the item instead.", "n")
        # Faults that all items would share are raised once.
        prompt_options(options, read_tool_use(options), self.limits.max_model_len)

        async def answer(messages: Messages) -> Answer:
            async with self.open_chat(messages, params, **options) as generation:
                return (await generation.collect())[0]

        return await self._batches.run(items, answer)

    async def tokenize(
        self,
        prompt: str | Messages,
        *,
        images: Sequence[ImageSource] = (),
        **options: Unpack[ChatOptions],
    ) -> Tokenization:
        """The tokens that messages, or a raw prompt and its images, would take."""
        if images and not isinstance(prompt, str):
            raise InvalidValue("images go with a raw prompt. Put them in the messages.", "images")

        def build(prompts: PromptBuilder, how: PromptOptions) -> Awaitable[Prompt]:
            if isinstance(prompt, str):
                return prompts.raw(prompt, images, how)
            return prompts.chat(prompt, how)

        with self.monitor.request() as trace:
            return await self._ready_intake().count(trace, build, options)

    def open_chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AbstractAsyncContextManager[Generation]:
        """Like `chat`, but entering the block admits the request, or raises why not."""
        return self._open(
            lambda prompts, how: prompts.chat(messages, how), params, options, templated=True
        )

    def open_prompt(
        self,
        prompt: str | list[int],
        params: SamplingParams | None = None,
        *,
        images: Sequence[ImageSource] = (),
        **options: Unpack[RequestOptions],
    ) -> AbstractAsyncContextManager[Generation]:
        """Like `generate`, but entering the block admits the request, or raises why not."""
        return self._open(lambda prompts, how: prompts.raw(prompt, images, how), params, options)

    @asynccontextmanager
    async def _open(
        self,
        build: Build,
        params: SamplingParams | None,
        options: RequestOptions,
        templated: bool = False,
    ) -> AsyncGenerator[Generation]:
        with self.monitor.request() as trace:
            intake = self._ready_intake()
            async with intake.open(trace, build, params, options, templated) as generation:
                yield generation

    def _ready_intake(self) -> Intake:
        if refusal := self._admission.refusal:
            raise EngineUnavailable(refusal)
        return self._intake

    async def _supervise(self, supervisor: Supervisor) -> Exception:
        try:
            await supervisor.run()
        except Exception as error:  # whatever it is, no request may be left waiting
            self._admission.abort_all(f"The engine has stopped. {error}")
            await supervisor.stop()
            return error
