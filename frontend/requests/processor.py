"""Takes a request as far as the core, or refuses it before the first byte of its response."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass

from ..errors import RequestError
from ..grammar.writer import GrammarWriter
from ..outputs import ImageCost, Tokenization
from ..params.options import Options
from ..params.sampling import SamplingParams, SamplingResolver
from ..params.tool_choice import ToolUse
from ..prompts import ChatInput, Prompt, PromptBuilder, PromptInput, TokenLimits
from ..telemetry.trace import RequestTrace
from ..text.reasoning import Reasoning
from ..text.reply import ReplyFormat
from .admission import Admission
from .generation import Generation
from .journal import Journal
from .request import GenerationRequest

# Of one request: enough to overlap fetches, and few enough that none waits long for pixel memory.
PROMPTS_BUILT_AT_ONCE = 8


@dataclass(frozen=True)
class RequestProcessor:
    admission: Admission
    journal: Journal
    prompts: PromptBuilder
    sampling: SamplingResolver
    grammars: GrammarWriter
    max_model_len: int

    @asynccontextmanager
    async def submit(self, request: GenerationRequest) -> AsyncGenerator[list[Generation]]:
        """Gives a Generation for each input. Leaving the block cancels what still runs."""
        async with AsyncExitStack() as held:
            if request.list_field:
                yield await self._submit_list(request, request.list_field, held)
            else:
                (source,) = request.inputs
                yield [await held.enter_async_context(self._submit_one(source, request))]

    async def count(
        self, source: PromptInput, options: Options, trace: RequestTrace
    ) -> Tokenization:
        limits = TokenLimits(self.max_model_len, count_only=True)
        with self.admission.admit(choices=1) as slot:
            options.tool_use()  # refuses the same tool choices as `submit`
            with trace.during("preprocess"):
                async with slot.interruptible():
                    prompt = await self.prompts.build(source, options, limits, trace)
        trace.add_prompt(len(prompt.tokens), prompt.image_tokens)
        costs = zip(prompt.image_sizes, prompt.tokens_per_image, strict=True)
        images = [ImageCost(*size, tokens) for size, tokens in costs]
        return Tokenization(len(prompt.tokens), self.max_model_len, prompt.tokens, images)

    @asynccontextmanager
    async def _submit_one(
        self, source: PromptInput, request: GenerationRequest
    ) -> AsyncGenerator[Generation]:
        params, options, trace = self.sampling.check(request.params), request.options, request.trace
        tools = options.tool_use() if isinstance(source, ChatInput) else ToolUse()
        limits = TokenLimits(self.max_model_len, params.max_tokens)
        with self.admission.admit(params.n or 1, owner=request) as slot, ExitStack() as held:
            with trace.during("preprocess"):
                async with slot.interruptible():
                    grammar = await self.grammars.write(params.structure(), tools)
                    prompt = await self.prompts.build(source, options, limits, trace, request)
                    held.callback(prompt.release)
            form = self._reply_format(source, prompt, params, tools)
            grammar = grammar and self.grammars.after_reasoning(grammar, form.reasoning)
            room = self.max_model_len - len(prompt.tokens)
            samplings = self.sampling.resolve(params, room, grammar)
            tokenizer = self.prompts.format.tokenizer
            generation = slot.generation = Generation(self.journal, tokenizer, prompt, form, slot)
            held.callback(generation.end)
            generation.submit(samplings, options.background, trace)
            yield generation

    def _reply_format(
        self, source: PromptInput, prompt: Prompt, params: SamplingParams, tools: ToolUse
    ) -> ReplyFormat:
        if not isinstance(source, ChatInput):
            return ReplyFormat(params.stop_strings, Reasoning.NEVER, tools)
        # The template's stop words must not cut into a format that the request asked for.
        model, constrained = self.prompts.format, params.structure() or tools.required
        stop_strings = params.stop_strings + ([] if constrained else model.stop_strings)
        reasoning = Reasoning.after(prompt.opens_reasoning, model.may_reason)
        return ReplyFormat(stop_strings, reasoning, tools)

    async def _submit_list(
        self, request: GenerationRequest, field: str, held: AsyncExitStack
    ) -> list[Generation]:
        builds = asyncio.Semaphore(PROMPTS_BUILT_AT_ONCE)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    group.create_task(self._submit_item(request, field, index, builds, held))
                    for index in range(len(request.inputs))
                ]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _submit_item(
        self,
        request: GenerationRequest,
        field: str,
        index: int,
        builds: asyncio.Semaphore,
        held: AsyncExitStack,
    ) -> Generation:
        try:
            async with builds:
                submission = self._submit_one(request.inputs[index], request)
                return await held.enter_async_context(submission)
        except RequestError as error:
            if not (error.param and error.param.startswith(field)):
                raise
            place = f"{field}[{index}]"
            param = place + error.param.removeprefix(field)
            raise error.at(param, prefix=f"In {place}") from None
