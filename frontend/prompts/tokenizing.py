"""Turns a prompt into tokens with a placeholder for each image, and later expands those."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...engine.errors import StartupError
from ...engine.protocol import MediaSpan
from ..chat_messages import MediaPart, Message, media_in, strings_in
from ..errors import ImagePlaceholderMismatch, InvalidValue, RequestError
from ..families import Layout, Preprocessor
from ..text.tokenizer import Tokenizer, any_of
from .placeholders import Placeholders, counted
from .template import ChatTemplate

# Text with more characters than this for each token of context is counted before it is tokenized.
PRECOUNT_CHARACTERS_PER_TOKEN = 8
EXACTLY_COUNTED_EXCESS = 1 << 13  # tokens beyond the context, at which counting stops


@dataclass(frozen=True)
class TokenizedPrompt:
    tokens: list[int] | None  # with one placeholder an image or video; None if far too many to list
    text_tokens: int  # a lower bound if `tokens` is None
    media: list[MediaPart]  # in the order of their placeholders
    texts: list[str]  # what the client wrote, for an overflow's hints


class PromptTokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        preprocessor: Preprocessor | None,
        vocab_size: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._preprocessor = preprocessor
        self._vocab_size = vocab_size
        self._placeholders = preprocessor and Placeholders(preprocessor)
        names = (preprocessor.placeholder, preprocessor.video_placeholder) if preprocessor else ()
        self._placeholder_ids = {i for i in map(tokenizer.token_id, names) if i is not None}
        filler = preprocessor and preprocessor.filler and tokenizer.token_id(preprocessor.filler)
        self._item_ids = {filler} if filler else self._placeholder_ids  # in a layout's text
        self._image_caption = preprocessor.image_caption if preprocessor else ("", "")
        self._encode_layout = functools.lru_cache(maxsize=256)(tokenizer.encode)

    def chat(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        layouts: Mapping[MediaPart, Layout],
        literal: bool,
        limit: int,
        add_start: bool = False,
    ) -> TokenizedPrompt:
        """`layouts` supplies the text that some models put around a video."""
        assert self._template
        texts = [
            *(text for message in messages for text in message.texts()),
            *strings_in(variables),
        ]
        if len(messages) > limit + EXACTLY_COUNTED_EXCESS:  # each costs a token, even if empty
            return TokenizedPrompt(None, len(messages), media_in(messages), texts)
        if count := self._count_if_far_too_long(texts, limit):
            return TokenizedPrompt(None, count, media_in(messages), texts)
        if not literal:
            messages = self.place_images(messages)
        text, images = self._template.render(messages, variables), media_in(messages)
        captions = [
            layouts[part].caption if part in layouts else self._image_caption for part in images
        ]
        if any(map(any, captions)):
            text = self._with_captions(text, iter(captions))
        tokens = self._encode(text, images, add_start or self.has_processor)
        if (written := self._count_placeholders(tokens)) != len(images):
            raise ImagePlaceholderMismatch(
                f"The chat template wrote {counted(written, 'placeholder')} for "
                f"{counted(len(images), 'image')}. It may take images only in user messages: "
                "move them there, or start the server with another --chat-template.",
                "messages",
            )
        return self._checked(tokens, images, texts, "messages")

    def raw(
        self,
        prompt: str | Sequence[int],
        images: list[MediaPart],
        literal: bool,
        limit: int,
        add_start: bool = True,
    ) -> TokenizedPrompt:
        """A raw prompt has no template, so special tokens typed in it are not escaped."""
        if not isinstance(prompt, str):
            if len(prompt) > limit + EXACTLY_COUNTED_EXCESS:
                return TokenizedPrompt(None, len(prompt) - len(images), images, [])
            tokens, texts = list(prompt), []
        else:
            texts = [prompt]
            if count := self._count_if_far_too_long(texts, limit):
                return TokenizedPrompt(None, count, images, texts)
            if self._placeholders and self._preprocessor:
                image_text = self._preprocessor.image_text.join(self._image_caption)
                escape = self._tokenizer.escape
                prompt = self._placeholders.pattern.sub(
                    lambda typed: escape(typed[0]) if literal and not images else image_text, prompt
                )
            tokens = self._encode(prompt, images, add_start) if prompt else []
        if (typed := self._count_placeholders(tokens)) != len(images):
            assert self._preprocessor
            raise ImagePlaceholderMismatch(
                f"The prompt has {counted(typed, 'image placeholder')}, but the request has "
                f"{counted(len(images), 'image')}. Write {self._preprocessor.image_text} once for "
                "each image.",
                "prompt",
            )
        return self._checked(tokens, images, texts, "prompt")

    def with_end(self, prompt: TokenizedPrompt) -> TokenizedPrompt:
        """With what the tokenizer puts after every text. An embedding is read at that token."""
        end = self._tokenizer.end_ids
        tokens = prompt.tokens and prompt.tokens + end
        return replace(prompt, tokens=tokens, text_tokens=prompt.text_tokens + len(end))

    @property
    def has_processor(self) -> bool:
        """As in transformers, a processor adds special tokens to a chat; a tokenizer does not."""
        return self._preprocessor is not None

    def place_images(self, messages: list[Message]) -> list[Message]:
        """Moves images to the placeholders that users typed, or raises if the counts differ."""
        if not self._placeholders:
            return messages
        return list(map(self._placeholders.place_images, messages))

    def repeat_images(self, tokens: list[int], counts: Iterable[int]) -> list[int]:
        """Makes each placeholder, with the markers around it, stand that many times."""
        assert self._preprocessor
        counts, repeated = iter(counts), []
        image = self._tokenizer.encode(self._preprocessor.image_text)
        between = self._tokenizer.encode("".join(reversed(self._image_caption)))
        cut = next(i for i, token in enumerate(image, 1) if token in self._placeholder_ids)
        for token in tokens:
            repeated.append(token)
            if token in self._placeholder_ids:
                repeated += (image[cut:] + between + image[:cut]) * (next(counts) - 1)
        return repeated

    def opens_reasoning(self, tokens: list[int]) -> bool:
        """Whether the prompt's last turn has a <think> that it does not close."""
        start, end = self._tokenizer.reasoning_tags.start, self._tokenizer.reasoning_tags.end
        opening, closing = map(self._tokenizer.token_id, (start, end))
        if opening is None:  # a user could have typed it, so trust only the prompt's very end
            return self._tokenizer.decode(tokens[-2 * len(start) :]).rstrip().endswith(start)
        marks = self._tokenizer.special_ids | {opening, closing}
        return next((token for token in reversed(tokens) if token in marks), None) == opening

    def media_tokens(self, layout: Layout) -> int:
        if layout.token_ids:
            return len(layout.token_ids)
        return len(self._encode_layout(layout.text)) + sum(i.tokens - 1 for i in layout.items)

    def expand(
        self, tokens: list[int], layouts: Iterable[Layout], digests: Iterable[bytes]
    ) -> tuple[list[int], list[MediaSpan]]:
        """Replaces each placeholder with its image's tokens, and says where each item went."""
        layouts, digests = iter(layouts), iter(digests)
        expanded: list[int] = []
        spans = []
        for token in tokens:
            if token not in self._placeholder_ids:
                expanded.append(token)
                continue
            layout = next(layouts)
            items = iter(layout.items)
            if layout.token_ids:
                start, item = len(expanded) + layout.span_start, next(items)
                spans.append(MediaSpan(next(digests), start, item.tokens, item.grid))
                expanded += layout.token_ids
                continue
            for marker in self._encode_layout(layout.text):
                if marker in self._item_ids:
                    item = next(items)
                    place = len(expanded), item.tokens, item.grid, item.seconds
                    spans.append(MediaSpan(next(digests), *place))
                    expanded += [marker] * item.tokens
                else:
                    expanded.append(marker)
        return expanded, spans

    def check_agreement(self, config: dict[str, Any]) -> None:
        """Checks at start-up that tokenizer, preprocessor and template agree, on two images."""
        if not self._preprocessor:
            return
        if self._preprocessor.imports_torch:
            self._check_sample(*self._preprocessor.sample)
        else:
            self._check_layouts(self._preprocessor, config)
        if self._template:
            self._check_template(self._template, self._preprocessor.placeholder)

    def _check_layouts(self, preprocessor: Preprocessor, config: dict[str, Any]) -> None:
        filler = preprocessor.filler or preprocessor.placeholder
        found, path = self._tokenizer.token_id(filler), self._tokenizer.path
        expected = config.get("image_token_id", found)
        layouts = [preprocessor.layout(*size) for size in [(640, 480), (300, 900)]]
        tokens = self._tokenizer.encode("".join(layout.text for layout in layouts))
        items = sum(len(layout.items) for layout in layouts)
        if sum(map(tokens.count, self._item_ids)) != items or expected != found:
            raise StartupError(
                f"{path} does not encode {filler} as the model's "
                f"image token (id {expected}). Use the tokenizer that came with the model."
            )
        if max(tokens) >= self._vocab_size:
            raise StartupError(
                f"{path} gives an image the token {max(tokens)}, but "
                f"the model has only {self._vocab_size}. Use the tokenizer that came with it."
            )

    def _check_template(self, template: ChatTemplate, placeholder: str) -> None:
        parts = (MediaPart(b"", ""), "or", MediaPart(b"", ""), "Which?")
        try:
            text = template.render([Message("user", parts, "")], {})
            written = self._count_placeholders(self._tokenizer.encode(text))
            fault = written != 2 and f"it writes {placeholder} {counted(written, 'time')}"
        except RequestError as error:
            fault = error.message
        if fault:
            raise StartupError(
                f"The chat template in {template.path} fails on a message with 2 "
                f"images: {fault}. Mend it, or give another with --chat-template."
            )

    def _check_sample(self, text: str, expected: tuple[int, ...]) -> None:
        images = [MediaPart(b"", "")] * sum(map(expected.count, self._placeholder_ids))
        try:
            found = self.raw(text, images, literal=False, limit=len(text)).tokens
        except RequestError:
            found = None
        if found != list(expected):
            raise StartupError(
                f"{self._tokenizer.path} does not give a prompt the ids that the model's processor "
                "does. Save the processor again with this version of transformers."
            )

    def _encode(self, text: str, images: list[MediaPart], add_start: bool) -> list[int]:
        if images and (family := self._preprocessor):
            text, add_start = text.join(family.frame), add_start and family.adds_start
        return self._tokenizer.encode(text, add_start=add_start)

    def _with_captions(self, text: str, captions: Iterator[tuple[str, str]]) -> str:
        family = self._preprocessor
        assert family
        written = {
            family.image_text,
            family.video_text,
            family.placeholder,
            family.video_placeholder,
        }
        return any_of(written - {""}).sub(
            lambda found: found[0].join(next(captions, ("", ""))), text
        )

    def _count_if_far_too_long(self, texts: list[str], limit: int) -> int | None:
        """A lower bound on the tokens, if it is far over the limit. Saves tokenizing it all."""
        enough = limit + EXACTLY_COUNTED_EXCESS
        if sum(map(len, texts)) <= max(PRECOUNT_CHARACTERS_PER_TOKEN * limit, enough):
            return None
        count = self._tokenizer.count_at_least(texts, enough)
        return count if count > enough else None

    def _count_placeholders(self, tokens: list[int]) -> int:
        return sum(map(tokens.count, self._placeholder_ids))

    def _checked(
        self, tokens: list[int], images: list[MediaPart], texts: list[str], param: str
    ) -> TokenizedPrompt:
        if not tokens:
            raise InvalidValue("The prompt is empty. Give at least one token.", param)
        for index, token in enumerate(tokens):
            if type(token) is not int or not 0 <= token < self._vocab_size:
                raise InvalidValue(
                    f"Token {index} of the prompt is {token!r:.40}, but this model's ids are the "
                    f"integers from 0 to {self._vocab_size - 1}.",
                    param,
                )
        return TokenizedPrompt(tokens, len(tokens) - len(images), images, texts)
