"""Builds a prompt in four steps. Every refusal that needs no pixels comes before they are decoded.

1. Read: validate the input, and find its media.
2. Open media: fetch each file and read its header, which tells how many tokens it takes.
3. Fit: shrink the videos, render and tokenize, then truncate or refuse what exceeds the context.
4. Expand: decode the pixels, and replace each placeholder with its spans.
"""

import dataclasses
import itertools
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager

from msgspec.structs import replace

from ...engine.config import EngineConfig
from ..chat_messages import MediaPart
from ..families import Preprocessor
from ..media.loader import MediaLoader, MediaRequest
from ..params.options import Options
from ..telemetry.trace import RequestTrace
from ..threads import Threads
from .fitting import Fitted, Fitter, MediaByPart
from .prompt import Prompt, PromptInput, TokenLimits
from .prompt_format import PromptFormat, preprocessor_of
from .reading import Chat, InputReader
from .tokenizing import TokenizedPrompt
from .video_budget import VideoBudget


class PromptBuilder:
    def __init__(
        self, config: EngineConfig, prompt_format: PromptFormat, media: MediaLoader | None
    ) -> None:
        """A text-only model needs no `media`."""
        self.format = prompt_format
        self.media = media
        self._config = config
        self._reader = InputReader(config, prompt_format)
        self._tokenizer = prompt_format.prompt_tokenizer
        self.threads = Threads("prompts")

    def close(self) -> None:
        self.threads.close()

    async def build(
        self,
        source: PromptInput,
        options: Options,
        limits: TokenLimits,
        trace: RequestTrace,
        owner: object = None,
    ) -> Prompt:
        """May be cancelled at any await, and then holds nothing. Pixels are charged to `owner`."""
        options = self._with_defaults(options)
        preprocessor = self.format.preprocessor_for(
            options.mm_processor_kwargs, options.media_io_kwargs
        )
        content = await self.threads.run(self._reader.read, source, options, limits)
        async with self._open_media(content.media, preprocessor, options, trace) as media:
            fitted = await self.threads.run(self._fit, content, media, options, limits)
            return await self._expand(fitted, limits, owner)

    def _with_defaults(self, options: Options) -> Options:
        literal = options.literal_placeholders
        return replace(
            options,
            truncation=options.truncation or self._config.truncation,
            literal_placeholders=self._config.literal_placeholders if literal is None else literal,
        )

    @asynccontextmanager
    async def _open_media(
        self,
        parts: list[MediaPart],
        preprocessor: Preprocessor | None,
        options: Options,
        trace: RequestTrace,
    ) -> AsyncGenerator[MediaByPart]:
        if not parts:
            yield {}
            return
        assert self.media and preprocessor
        salt = options.salt
        requests = [
            MediaRequest(
                part.source, preprocessor_of(part, preprocessor), part.param, part.kind, salt
            )
            for part in parts
        ]
        async with self.media.open(requests, options.trusted, trace) as opened:
            yield dict(zip(parts, opened, strict=True))

    def _fit(
        self,
        content: Chat | TokenizedPrompt,
        media: MediaByPart,
        options: Options,
        limits: TokenLimits,
    ) -> Fitted:
        if isinstance(content, Chat) and content.messages[-1].is_prefix:
            continued = {"continue_final_message": True, "add_generation_prompt": False}
            content = dataclasses.replace(content, variables=content.variables | continued)
        if isinstance(content, Chat) and self.media:
            memory = self.media.pixels.capacity
            media = VideoBudget(self._tokenizer, media, options, limits, memory).apply(content)
        return Fitter(self._tokenizer, media, options, limits).fit(content)

    async def _expand(self, fitted: Fitted, limits: TokenLimits, owner: object) -> Prompt:
        layouts = [each.layout for each in fitted.media]
        prompt = Prompt(
            fitted.tokens,
            image_sizes=[layout.size for layout in layouts],
            tokens_per_image=list(map(self._tokenizer.media_tokens, layouts)),
            opens_reasoning=self._tokenizer.opens_reasoning(fitted.tokens),
            dropped=fitted.dropped,
        )
        if layouts and limits.count_only:
            prompt.tokens, _ = self._tokenizer.expand(fitted.tokens, layouts, itertools.repeat(b""))
        elif layouts:
            assert self.media
            items, prompt.media = await self.media.decode(fitted.media, owner)
            digests = (item.digest for item in items)
            prompt.tokens, prompt.spans = self._tokenizer.expand(fitted.tokens, layouts, digests)
        return prompt
