"""Turns what a caller asks for into a Generation, or refuses it."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from ..grammar.writer import GrammarWriter
from ..outputs import ImageCost, Tokenization
from ..params.options import ChatOptions, RequestOptions, prompt_options
from ..params.sampling import SamplingParams, SamplingResolver
from ..params.tool_choice import ToolUse, read_tool_use
from ..prompts import Prompt, PromptBuilder, PromptOptions
from ..telemetry.trace import Trace
from ..text.reasoning import Reasoning
from ..text.reply import ReplyFormat
from .admission import Admission, Ticket
from .generation import Generation
from .journal import Journal

Build = Callable[[PromptBuilder, PromptOptions], Awaitable[Prompt]]


@dataclass(frozen=True)
class Intake:
    """The prompts of one list share a trace, which makes them one owner to every budget."""

    admission: Admission
    journal: Journal
    prompts: PromptBuilder
    sampling: SamplingResolver
    grammars: GrammarWriter
    context: int

    @asynccontextmanager
    async def open(
        self,
        trace: Trace,
        build: Build,
        params: SamplingParams | None,
        options: RequestOptions,
        templated: bool,
    ) -> AsyncGenerator[Generation]:
        prompts, params = self.prompts, self.sampling.check(params or SamplingParams())
        tools = read_tool_use(options) if templated else ToolUse()
        how = prompt_options(options, tools, self.context, max_tokens=params.max_tokens)
        with self.admission.admit(params.n or 1, owner=trace) as ticket, ExitStack() as held:
            async with _preprocessing(ticket, trace, how) as how:
                grammar = await self.grammars.write(params.structure(), tools)
                prompt = await build(prompts, how)
                held.callback(prompt.release)
            stops, reasoning = params.stop_strings, Reasoning.NEVER
            if templated:
                # The template's own stop words must not cut into a format that was asked for.
                stops += [] if params.structure() or tools.required else prompts.stop_strings
                reasoning = Reasoning.after(prompt.opens_reasoning, prompts.reasons)
            grammar = grammar and self.grammars.after_reasoning(grammar, reasoning)
            generation = Generation(
                self.journal,
                prompts.tokenizer,
                prompt,
                ReplyFormat(stops, reasoning, tools),
                self.sampling.resolve(params, self.context - len(prompt.tokens), grammar),
                options.get("background", False),
                partial(self.admission.hold_logprobs, ticket),
                trace,
            )
            held.callback(generation.end)
            ticket.on_abort = generation.end
            yield generation

    async def count(self, trace: Trace, build: Build, options: ChatOptions) -> Tokenization:
        with self.admission.admit(1, owner=trace) as ticket:
            how = prompt_options(options, read_tool_use(options), self.context, count_only=True)
            async with _preprocessing(ticket, trace, how) as how:
                prompt = await build(self.prompts, how)
        trace.add_prompt(len(prompt.tokens), prompt.image_tokens, lanes=[])
        costs = zip(prompt.image_sizes, prompt.tokens_per_image, strict=True)
        images = [ImageCost(*size, tokens) for size, tokens in costs]
        return Tokenization(len(prompt.tokens), self.context, prompt.tokens, images)


@asynccontextmanager
async def _preprocessing(
    ticket: Ticket, trace: Trace, how: PromptOptions
) -> AsyncGenerator[PromptOptions]:
    with trace.during("preprocess"):
        async with ticket.interruptible():
            yield replace(how, fetching=partial(trace.during, "fetch"), owner=trace)
