"""Builds prompts. Each refusal comes at the first step that can tell, and before any decoding."""

import itertools
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from ...engine.checkpoint import Checkpoint
from ...engine.config import EngineConfig
from ...engine.errors import StartupError
from ...engine.specs import ModelSpec, read_config
from ..errors import InvalidValue
from ..families import FAMILIES, Preprocessor
from ..media import ImageSource
from ..media.loader import MediaLoader, MediaRequest, OpenMedia
from ..text.tokenizer import END_THINK, THINK, Tokenizer
from ..threads import Threads
from .messages import MediaPart, Message, MessageReader, Part, media_in, read_media
from .overflow import overflow_error
from .prompt import Dropped, Prompt, PromptOptions
from .quota import Quota
from .template import RESERVED_VARIABLES, ChatTemplate
from .template_files import TemplateFile, find_template
from .tokenizing import Draft, Drafter
from .truncation import shorten

CHARACTERS_PER_TOKEN = 4  # a guess, used only to space truncation's cuts

Opened = dict[MediaPart, OpenMedia]


class PromptBuilder:
    """`chat` and `raw` may be cancelled at any await, and then hold nothing."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        """Blocks, and needs neither an event loop nor the weights."""
        self._config = config
        model_config = read_config(checkpoint, config)
        preprocessor = _load_preprocessor(config, checkpoint, spec, model_config)
        family = preprocessor or Preprocessor  # whose defaults suit a text model
        file = _choose_template(config, checkpoint, family, model_config)
        stop_words = file.stop_words if file else []
        self.tokenizer = Tokenizer(checkpoint, [*family.end_tokens, *stop_words], family.needs_bos)
        # The template's stop words that are not single tokens, for a chat's detokenizer.
        self.stop_strings = [word for word in stop_words if self.tokenizer.token_id(word) is None]
        self._preprocessor = preprocessor
        self._quota = Quota(config, preprocessor)
        media_texts = {"image": family.image_text, "video": family.video_text}
        self._template = file and ChatTemplate(file, self.tokenizer, media_texts)
        self._drafter = Drafter(
            self.tokenizer, self._template, preprocessor, spec.decoder.vocab_size
        )
        self._drafter.check_agreement(model_config)
        # Whether an answer may begin with reasoning.
        self.reasons = self.tokenizer.token_id(THINK) is not None or bool(
            file and (THINK in file.jinja or END_THINK in file.jinja)
        )
        self.media = MediaLoader(config) if preprocessor else None
        self._threads = Threads("prompts")

    async def start(self) -> None:
        if self.media:
            self.media.start()

    async def close(self) -> None:
        self._threads.close()
        if self.media:
            await self.media.close()

    def image_tokens(self, width: int, height: int) -> int:
        """The prompt tokens that such an image costs; 0 if the model takes none."""
        if not self._preprocessor:
            return 0
        return self._drafter.image_tokens(self._preprocessor.layout(width, height))

    async def chat(self, messages: Any, options: PromptOptions) -> Prompt:
        if not self._template:
            raise InvalidValue(
                f"{self._config.model} has no chat template. Send a raw prompt to "
                "/v1/completions, or start the server with --chat-template.",
                "messages",
            )
        preprocessor = self._configure(options)
        truncate = (options.truncation or self._config.truncation) == "auto"
        limit = options.max_model_len
        if not truncate and isinstance(messages, list) and len(messages) > options.token_bound:
            unread = Draft(None, len(messages), media=[], texts=[])  # a token each, at the least
            return await self._finish(unread, {}, options, "messages", can_truncate=True)
        write = partial(
            self._drafter.chat,
            variables={**(options.chat_template_kwargs or {}), "tools": options.tools or None},
            literal=self._literal(options),
            limit=options.token_bound,
        )

        def read() -> tuple[list[Message], list[Message], Draft, int]:
            whole = _read_chat(messages, options)
            kept = self._quota.shorten(whole) if truncate else whole
            self._quota.check(media_in(kept), "messages")
            draft = write(kept)
            lost_text = 0 if kept is whole else write(whole).text_tokens - draft.text_tokens
            return whole, kept, draft, lost_text

        whole, kept, draft, lost_text = await self._threads.run(read)
        async with self._open(draft.media, preprocessor, options) as images:
            if any(any(image.layout.caption) for image in images.values()):
                write = partial(write, layouts={part: i.layout for part, i in images.items()})
                draft = await self._threads.run(write, kept)
            length = self._length(draft, images)
            room = limit - max(min(options.reserved_tokens, limit // 2), 1)
            if truncate and length > room:
                kept = await self._threads.run(self._within_context, kept, write, images, room)
                draft = await self._threads.run(write, kept)
            can_truncate = not truncate and sum(m.role != "system" for m in whole) > 1
            prompt = await self._finish(draft, images, options, "messages", can_truncate)
        lost = len(whole) - len(kept), len(media_in(whole)) - len(draft.media)
        if any(lost):
            prompt.dropped = Dropped(*lost, tokens=max(lost_text + length - len(prompt.tokens), 0))
        return prompt

    async def raw(
        self, prompt: str | list[int], images: Sequence[ImageSource], options: PromptOptions
    ) -> Prompt:
        preprocessor = self._configure(options)
        if not isinstance(images, list | tuple):
            raise InvalidValue("images must be a list.", "images")
        self._quota.check_count("image", len(images), "images")
        parts = [read_media(source, f"images[{i}]") for i, source in enumerate(images)]
        literal, limit = self._literal(options), options.token_bound
        draft = await self._threads.run(self._drafter.raw, prompt, parts, literal, limit)
        async with self._open(parts, preprocessor, options) as opened:
            return await self._finish(draft, opened, options, "prompt", can_truncate=False)

    @asynccontextmanager
    async def _open(
        self, parts: list[MediaPart], preprocessor: Preprocessor | None, options: PromptOptions
    ) -> AsyncIterator[Opened]:
        if not parts:
            yield {}
            return
        assert self.media and preprocessor
        low = preprocessor.low_detail()
        requests = [
            MediaRequest(
                part.source, low if part.low_detail else preprocessor, part.param, part.kind
            )
            for part in parts
        ]
        async with self.media.open(requests, options.trusted, options.fetching) as images:
            yield dict(zip(parts, images, strict=True))

    async def _finish(
        self,
        draft: Draft,
        opened: Opened,
        options: PromptOptions,
        param: str,
        can_truncate: bool,
    ) -> Prompt:
        images = [opened[part] for part in draft.media]
        cost = self._drafter.image_tokens
        if draft.tokens is None or self._length(draft, opened) >= options.token_bound:
            raise await self._threads.run(
                overflow_error, draft, images, cost, options.max_model_len, param, can_truncate
            )
        layouts = [image.layout for image in images]
        prompt = Prompt(
            draft.tokens,
            image_tokens=sum(map(cost, layouts)),
            image_sizes=[layout.size for layout in layouts],
            tokens_per_image=list(map(cost, layouts)),
            opens_reasoning=self._drafter.opens_reasoning(draft.tokens),
        )
        if images and options.count_only:
            prompt.tokens, _ = self._drafter.expand(draft.tokens, layouts, itertools.repeat(b""))
        elif images:
            assert self.media
            decoded, prompt.reservation = await self.media.decode(images, options.owner)
            items = list(itertools.chain.from_iterable(decoded))
            digests = (item.digest for item in items)
            prompt.tokens, prompt.spans = self._drafter.expand(draft.tokens, layouts, digests)
            prompt.items = list({item.digest: item for item in items}.values())
        return prompt

    def _length(self, draft: Draft, images: Opened) -> int:
        costs = (self._drafter.image_tokens(images[part].layout) for part in draft.media)
        return draft.text_tokens + sum(costs)

    def _within_context(
        self,
        messages: list[Message],
        write: Callable[[list[Message]], Draft],
        images: Opened,
        room: int,
    ) -> list[Message]:
        def share(part: Part) -> float:
            if isinstance(part, str):
                return len(part) / CHARACTERS_PER_TOKEN / max(room, 1)
            return self._drafter.image_tokens(images[part].layout) / max(room, 1)

        return shorten(messages, share, lambda kept: self._length(write(kept), images) <= room)

    def _configure(self, options: PromptOptions) -> Preprocessor | None:
        if not options.mm_processor_kwargs:
            return self._preprocessor
        try:
            return _configured(self._preprocessor, options.mm_processor_kwargs)
        except ValueError as error:
            raise InvalidValue(f"mm_processor_kwargs: {error}.", "mm_processor_kwargs") from None

    def _literal(self, options: PromptOptions) -> bool:
        literal = options.literal_placeholders
        return self._config.literal_placeholders if literal is None else literal


def _read_chat(messages: Any, options: PromptOptions) -> list[Message]:
    reader, variables, param = MessageReader(), options.chat_template_kwargs, "chat_template_kwargs"
    reader.check_json(options.tools, "tools")
    reader.check_json(variables, param)
    for name in RESERVED_VARIABLES.intersection(variables or ()):
        raise InvalidValue(f"{param} may not set {name}. Leave it out.", param)
    return reader.read(messages)


def _load_preprocessor(
    config: EngineConfig, checkpoint: Checkpoint, spec: ModelSpec, model_config: dict[str, Any]
) -> Preprocessor | None:
    preprocessor = spec.vision and FAMILIES[spec.family].load(checkpoint, spec.vision, model_config)
    if not config.mm_processor_kwargs:
        return preprocessor
    try:
        return _configured(preprocessor, config.mm_processor_kwargs)
    except ValueError as error:
        raise StartupError(f"--mm-processor-kwargs: {error}.") from None


def _choose_template(
    config: EngineConfig,
    checkpoint: Checkpoint,
    family: Preprocessor | type[Preprocessor],
    model_config: dict[str, Any],
) -> TemplateFile | None:
    if config.chat_template is None and (jinja := family.chat_template(model_config)):
        return TemplateFile(checkpoint.path("config.json"), jinja)
    return find_template(checkpoint, config.chat_template)


def _configured(preprocessor: Preprocessor | None, kwargs: dict[str, Any]) -> Preprocessor:
    if not preprocessor:
        raise ValueError("this model takes no images. Leave it out")
    return preprocessor.configure(kwargs)
