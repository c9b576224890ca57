"""Takes a request as far as the core, or refuses it before the first byte of its response."""

import asyncio
import dataclasses
import re
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from ...engine.fair_queue import on_behalf_of
from ...engine.protocol import Precedence, PromptTokens, Sampling, Shared
from ..errors import InvalidValue, RequestError, UnsupportedParameter
from ..grammar.writer import GrammarWriter
from ..outputs import ImageCost, Tokenization
from ..params.options import Options
from ..params.resolver import SamplingResolver
from ..params.tool_choice import ToolUse
from ..prompts import ChatInput, PromptBuilder, PromptInput, TokenLimits
from ..telemetry.trace import RequestTrace
from ..text.reasoning import Reasoning
from .admission import Admission
from .embedding import Embedder
from .generation import Generation
from .journal import Journal
from .reply_format import reply_format
from .request import GenerationRequest
from .tasks import all_or_none

# Of one request: enough to overlap fetches, and few enough that none waits long for pixel memory.
PROMPTS_BUILT_AT_ONCE = 8
# Workers keep a grammar compiled for as long as its Shared lives. Most take kilobytes there, and
# the largest some tens of megabytes.
RECENT_GRAMMARS = 16
MAX_RETURNED_IDS = 1 << 23  # about 50 MB of JSON


@dataclass(frozen=True)
class RequestProcessor:
    admission: Admission
    journal: Journal
    prompts: PromptBuilder
    sampling: SamplingResolver
    grammars: GrammarWriter
    max_model_len: int
    adapters: Sequence[str] = ()  # their names, in the order of their slots
    pooling: Embedder | None = None
    arrivals: Iterator[int] = field(default_factory=count)

    @property
    def embedder(self) -> Embedder:
        if not self.pooling:
            raise UnsupportedParameter(
                "This model is served to generate text. For embeddings, start it with "
                "--convert embed.",
                "model",
            )
        return self.pooling

    def adapter_slot(self, name: str | None) -> int:
        if name and name not in self.adapters:
            known = " or ".join(map(repr, self.adapters)) or "none, or load it with lora_modules"
            raise InvalidValue(f"There is no adapter {name!r:.200}. Use {known}.", "adapter")
        return self.adapters.index(name) + 1 if name else 0

    @asynccontextmanager
    async def submit(self, request: GenerationRequest) -> AsyncGenerator[list[Generation]]:
        """Gives a Generation for each input. Leaving the block cancels what still runs.

        Inside the block it has no reference to the request, whose inputs may be large.
        """
        with ExitStack() as held:
            with on_behalf_of(request.trace):
                generations = await _Submission(self, request, held).submit()
            del request
            yield generations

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

    async def detokenize(self, tokens: list[int]) -> str:
        model = self.prompts.format
        if (token := max(tokens, default=0)) >= model.vocab_size:
            message = f"tokens has the id {token}; ids end at {model.vocab_size - 1}."
            raise InvalidValue(message, "tokens")
        with self.admission.admit(choices=1):
            decode = partial(model.tokenizer.decode, skip_special=False)
            return await self.prompts.threads.run(decode, tokens)


@lru_cache(RECENT_GRAMMARS)
def _shared_grammar(grammar: str) -> Shared[str]:
    return Shared(grammar)


class _Settings(NamedTuple):
    """What is worked out once for all of a request's prompts."""

    sampling: Sampling
    grammar: str | None
    prediction: list[int]


class _Submission:
    """One request on its way to the core. All that must outlive it goes into `held`."""

    def __init__(
        self, processor: RequestProcessor, request: GenerationRequest, held: ExitStack
    ) -> None:
        if processor.pooling and not request.embeds:
            raise UnsupportedParameter(
                "This model is served for embeddings. Use /v1/embeddings or engine.embed, or start "
                "it with --convert none.",
                "model",
            )
        self._adapter = processor.adapter_slot(request.options.adapter)
        self._processor = processor
        self._request = request
        self._held = held
        self._params = processor.sampling.check(request.params)
        self._is_chat = isinstance(request.inputs[0], ChatInput)
        self._tools = request.options.tool_use() if self._is_chat else ToolUse()
        self._settings: _Settings | None = None
        self._settings_lock = asyncio.Lock()
        self._grammars: dict[Reasoning, Shared[str]] = {}
        self._first_turn: int | None = None
        self._returned_ids = 0

    async def submit(self) -> list[Generation]:
        if not (list_field := self._request.list_field):
            return [await self._submit_prompt(0)]
        builds = asyncio.Semaphore(PROMPTS_BUILT_AT_ONCE)
        indices = range(len(self._request.inputs))
        return await all_or_none(self._submit_item(list_field, index, builds) for index in indices)

    async def _submit_item(
        self, list_field: str, index: int, builds: asyncio.Semaphore
    ) -> Generation:
        try:
            async with builds:
                return await self._submit_prompt(index)
        except RequestError as error:
            if not (within := re.fullmatch(r"(?:messages|prompt)\b(.*)", error.param or "")):
                raise
            place = f"{list_field}[{index}]"
            param = place + within[1]
            raise error.at(param, prefix=f"In {place}") from None

    async def _submit_prompt(self, index: int) -> Generation:
        processor, params, held = self._processor, self._params, self._held
        options, trace, n = self._request.options, self._request.trace, params.n or 1
        source, model = self._request.inputs[index], processor.prompts.format
        limits = TokenLimits(
            processor.max_model_len, params.max_tokens, embeds=self._request.embeds
        )
        slot = held.enter_context(processor.admission.admit(n, owner=trace))
        with trace.during("preprocess"):
            async with slot.interruptible():
                settings = await self._shared_settings()
                prompt = await processor.prompts.build(source, options, limits, trace, trace)
                held.callback(prompt.release)

        if params.return_token_ids:
            self._count_returned_ids(n * len(prompt.tokens))
        form = reply_format(model, params, self._tools, prompt, self._is_chat)
        if self._request.previews_calls:
            form = dataclasses.replace(form, previews_calls=True)
        room = limits.min_refused_length - len(prompt.tokens)
        sampling = replace(
            settings.sampling,
            max_tokens=min(settings.sampling.max_tokens, room),
            grammar=self._grammar(settings.grammar, form.reasoning) if settings.grammar else None,
        )
        choices = [(replace(sampling, choice=i), self._precedence(index * n + i)) for i in range(n)]
        prediction = settings.prediction or prompt.prediction
        tokens = PromptTokens(prompt.tokens, prompt.spans, options.salt, prediction, self._adapter)
        generation = Generation(processor.journal, model.tokenizer, prompt, form, slot)
        slot.generation = generation
        held.callback(generation.end)
        generation.submit(Shared(tokens), choices, trace)
        return generation

    async def _shared_settings(self) -> _Settings:
        async with self._settings_lock:
            self._settings = self._settings or await self._resolve_settings()
        return self._settings

    async def _resolve_settings(self) -> _Settings:
        processor, params = self._processor, self._params
        tokenizer = processor.prompts.format.tokenizer
        grammar = await processor.grammars.write(params.structure(), self._tools)

        def resolve() -> _Settings:
            sampling = processor.sampling.resolve(params, tokenizer, bool(grammar))
            longest = min(sampling.max_tokens, processor.max_model_len)
            prediction = processor.sampling.prediction(params, tokenizer, longest)
            return _Settings(sampling, grammar, prediction)

        slow = (
            params.prediction or params.bad_words or params.logit_bias or params.allowed_token_ids
        )
        settings = await processor.prompts.threads.run(resolve) if slow else resolve()
        rules = settings.sampling.token_rules
        size = len(grammar or "") + (rules.value.nbytes if rules else 0)
        self._held.enter_context(processor.admission.hold_rules(size))
        return settings

    def _count_returned_ids(self, count: int) -> None:
        self._returned_ids += count
        if self._returned_ids > MAX_RETURNED_IDS:
            raise InvalidValue(
                f"Repeating the prompt's ids for every choice would take over {MAX_RETURNED_IDS}. "
                "Lower n, or split the request.",
                "return_token_ids",
            )

    def _grammar(self, grammar: str, reasoning: Reasoning) -> Shared[str]:
        if reasoning not in self._grammars:
            whole = self._processor.grammars.after_reasoning(grammar, reasoning)
            self._grammars[reasoning] = _shared_grammar(whole)
        return self._grammars[reasoning]

    def _precedence(self, sibling: int) -> Precedence:
        """A request's k-th choice queues as if it came k requests later, so others get between."""
        if self._first_turn is None:
            self._first_turn = next(self._processor.arrivals)
        options = self._request.options
        return Precedence(
            options.background, options.priority or 0, self._first_turn + sibling, sibling
        )
