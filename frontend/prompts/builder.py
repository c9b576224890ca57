"""Builds a prompt in four steps. Every refusal that needs no pixels comes before they are decoded.

1. Read: validate the input, and find its media.
2. Open media: fetch each file and read its header, which tells how many tokens it takes.
   A document becomes an image for each page.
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
from ..media.loader import MediaLoader
from ..media.opening import MediaRequest, OpenMedia
from ..params.options import Options
from ..params.resolver import MAX_CHARACTERS_PER_TOKEN
from ..telemetry.trace import RequestTrace
from ..threads import Threads
from .fitting import Fitted, Fitter, MediaByPart
from .pages import with_pages
from .prompt import Prompt, PromptInput, TokenLimits
from .prompt_format import PromptFormat, preprocessor_of
from .reading import Chat, InputReader
from .text_layer import as_running_text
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
        content = await self.threads.run(self._read, source, options, limits)
        if isinstance(content, Fitted):
            return await self._expand(content, limits, owner)
        async with self._open_media(content.media, preprocessor, options, trace) as media:
            fitted = await self.threads.run(self._fit, content, media, options, limits)
            prompt = await self._expand(fitted, limits, owner)
        if prompt.media and (layer := prompt.media.text_layer):
            try:
                prompt.prediction = await self.threads.run(
                    self._guess_answer, layer, limits.max_model_len
                )
            except BaseException:
                prompt.release()
                raise
        return prompt

    def _read(
        self, source: PromptInput, options: Options, limits: TokenLimits
    ) -> Chat | TokenizedPrompt | Fitted:
        """Plain text is fitted at once, since a second turn on a thread would cost more."""
        content = self._reader.read(source, options, limits)
        return content if content.media else self._fit(content, {}, options, limits)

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
    ) -> AsyncGenerator[dict[MediaPart, list[OpenMedia]]]:
        assert self.media and preprocessor
        salt = options.salt
        requests = [
            MediaRequest(
                part.source,
                preprocessor_of(part, preprocessor),
                part.param,
                part.kind,
                salt,
                part.pages,
            )
            for part in parts
        ]
        async with self.media.open(requests, options.trusted, trace) as opened:
            groups = itertools.groupby(opened, key=lambda each: each.request)
            yield {part: list(group) for part, (_, group) in zip(parts, groups, strict=True)}

    def _split_documents(
        self,
        content: Chat | TokenizedPrompt,
        opened: dict[MediaPart, list[OpenMedia]],
        options: Options,
    ) -> tuple[Chat | TokenizedPrompt, MediaByPart]:
        media: dict[MediaPart, OpenMedia] = {}
        pages: dict[MediaPart, list[MediaPart]] = {}
        for part, group in opened.items():
            if len(group) > 1:
                pages[part] = [dataclasses.replace(part) for _ in group]
            media.update(zip(pages.get(part, [part]), group, strict=True))
        if pages:
            content = with_pages(
                content, pages, self._tokenizer, bool(options.literal_placeholders)
            )
            content = self._reader.within_quota(content, options)
        return content, media

    def _fit(
        self,
        content: Chat | TokenizedPrompt,
        opened: dict[MediaPart, list[OpenMedia]],
        options: Options,
        limits: TokenLimits,
    ) -> Fitted:
        content, media = self._split_documents(content, opened, options)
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

    def _guess_answer(self, text_layer: str, most: int) -> list[int]:
        text = as_running_text(text_layer[: most * MAX_CHARACTERS_PER_TOKEN])
        tokenizer = self.format.tokenizer
        return [
            t for t in tokenizer.encode(tokenizer.escape(text))[:most] if t < self.format.vocab_size
        ]
