"""The first step of building a prompt: validates the input and finds its media, with no I/O."""

from dataclasses import dataclass, replace
from typing import Any

from ...engine.config import EngineConfig
from ..chat_messages import MediaPart, Message, media_in
from ..errors import InvalidValue
from ..params.options import Options
from ..params.validation import check_text, without_numpy
from .media_quota import MediaQuota
from .message_reader import read_media
from .overflow import overflow_error
from .prompt import ChatInput, PromptInput, RawInput, TokenLimits
from .prompt_format import PromptFormat
from .template import RESERVED_VARIABLES
from .tokenizing import TokenizedPrompt


@dataclass(frozen=True)
class Chat:
    original: list[Message]
    messages: list[Message]  # the same list, unless truncation dropped media beyond the quota
    variables: dict[str, Any]  # for the template

    @property
    def media(self) -> list[MediaPart]:
        return media_in(self.messages)


class InputReader:
    def __init__(self, config: EngineConfig, prompt_format: PromptFormat) -> None:
        self._model = config.model
        self._format = prompt_format
        self._quota = MediaQuota(config, prompt_format.preprocessor)

    def read(
        self, source: PromptInput, options: Options, limits: TokenLimits
    ) -> Chat | TokenizedPrompt:
        """A raw prompt has no template to wait for, so it is tokenized at once."""
        if isinstance(source, ChatInput):
            return self._read_chat(source, options, limits)
        return self._read_raw(source, options, limits)

    def within_quota(
        self, content: Chat | TokenizedPrompt, options: Options
    ) -> Chat | TokenizedPrompt:
        """Truncates or refuses again, once the pages of its documents have been counted."""
        if isinstance(content, Chat) and options.truncation == "auto":
            content = replace(content, messages=self._quota.shorten(content.messages))
        self._quota.check_pages(
            content.media, "messages" if isinstance(content, Chat) else "images"
        )
        return content

    def _read_chat(self, source: ChatInput, options: Options, limits: TokenLimits) -> Chat:
        messages = source.messages
        if not self._format.template:
            raise InvalidValue(
                f"{self._model} has no chat template. Send a raw prompt to "
                "/v1/completions, or start the server with --chat-template.",
                "messages",
            )
        truncate = options.truncation == "auto"
        if (
            not truncate
            and isinstance(messages, list)
            and len(messages) > limits.min_refused_length
        ):
            unread = TokenizedPrompt(None, len(messages), [], [])  # each takes a token at least
            tokenizer = self._format.prompt_tokenizer
            raise overflow_error(unread, [], tokenizer, limits, "messages", can_truncate=True)

        reader, variables = source.reader(), options.chat_template_kwargs or {}
        reader.check_json(options.shown_tools, "tools")
        reader.check_json(options.documents, "documents")
        reader.check_json(variables, param := "chat_template_kwargs")
        for name in RESERVED_VARIABLES.intersection(variables):
            raise InvalidValue(f"{param} may not set {name}. Leave it out.", param)
        original = reader.read(messages)
        kept = self._quota.shorten(original) if truncate else original
        self._quota.check(media_in(kept), "messages")
        if not options.literal_placeholders:  # only to refuse a mismatch before anything is fetched
            self._format.prompt_tokenizer.place_images(kept)
        return Chat(original, kept, options.template_variables())

    def _read_raw(self, source: RawInput, options: Options, limits: TokenLimits) -> TokenizedPrompt:
        if not isinstance(source.images, list | tuple):
            raise InvalidValue("images must be a list.", "images")
        self._quota.check_count("image", len(source.images), "images")
        media = [read_media(image, f"images[{i}]") for i, image in enumerate(source.images)]
        prompt = without_numpy(source.prompt, depth=1)
        if not isinstance(prompt, list | tuple):
            check_text(prompt, "prompt")
            if source.is_plain_text:
                prompt = self._format.tokenizer.escape(prompt)
        literal, add_start = options.literal_placeholders, options.add_special_tokens is not False
        tokenizer = self._format.prompt_tokenizer
        tokenized = tokenizer.raw(
            prompt, media, bool(literal), limits.min_refused_length, add_start
        )
        adds_end = limits.embeds and add_start and isinstance(prompt, str)
        return tokenizer.with_end(tokenized) if adds_end else tokenized
