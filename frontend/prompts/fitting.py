"""The third step of building a prompt: tokenizes it, and truncates or refuses what is too long."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..chat_messages import MediaPart, Message, Part, media_in
from ..media.opening import OpenMedia
from ..params.options import Options
from .overflow import overflow_error
from .prompt import Dropped, TokenLimits
from .reading import Chat
from .tokenizing import PromptTokenizer, TokenizedPrompt
from .truncation import shorten

CHARACTERS_PER_TOKEN = 4  # an estimate, used only to space truncation's cuts

MediaByPart = Mapping[MediaPart, OpenMedia]


@dataclass(frozen=True)
class Fitted:
    tokens: list[int]  # with one placeholder for each of `media`
    media: list[OpenMedia]
    dropped: Dropped | None = None


class Fitter:
    """For one prompt, whose media is open."""

    def __init__(
        self, tokenizer: PromptTokenizer, media: MediaByPart, options: Options, limits: TokenLimits
    ) -> None:
        self._tokenizer = tokenizer
        self._media = media
        self._layouts = {part: opened.layout for part, opened in media.items()}
        self._literal = bool(options.literal_placeholders)
        self._add_start = bool(options.add_special_tokens)
        special = options.add_special_tokens
        self._add_end = limits.embeds and (tokenizer.has_processor if special is None else special)
        self._truncate = options.truncation == "auto"
        self._limits = limits

    def fit(self, content: Chat | TokenizedPrompt) -> Fitted:
        if isinstance(content, Chat):
            return self._fit_chat(content)
        return Fitted(*self._checked(content, "prompt", can_truncate=False))

    def _fit_chat(self, chat: Chat) -> Fitted:
        kept = chat.messages
        first = tokenized = self._tokenize(chat, kept)
        if self._truncate and self._length(first) > (room := self._limits.truncate_to):
            kept = shorten(
                kept,
                self._share,
                fits=lambda some: self._length(self._tokenize(chat, some)) <= room,
            )
            tokenized = self._tokenize(chat, kept)
        can_truncate = not self._truncate and sum(m.role != "system" for m in chat.original) > 1
        tokens, media = self._checked(tokenized, "messages", can_truncate)

        lost = len(chat.original) - len(kept), len(media_in(chat.original)) - len(media)
        if not any(lost):
            return Fitted(tokens, media)
        whole = first if chat.messages is chat.original else self._tokenize(chat, chat.original)
        lost_tokens = max(self._length(whole) - self._length(tokenized), 0)
        return Fitted(tokens, media, Dropped(*lost, lost_tokens))

    def _tokenize(self, chat: Chat, messages: list[Message]) -> TokenizedPrompt:
        limit = self._limits.min_refused_length
        tokenized = self._tokenizer.chat(
            messages, chat.variables, self._layouts, self._literal, limit, self._add_start
        )
        return self._tokenizer.with_end(tokenized) if self._add_end else tokenized

    def _length(self, tokenized: TokenizedPrompt) -> int:
        """Once expanded. Media that the quota dropped was never opened, and counts as nothing."""
        layouts = (self._layouts[part] for part in tokenized.media if part in self._layouts)
        return tokenized.text_tokens + sum(map(self._tokenizer.media_tokens, layouts))

    def _share(self, part: Part) -> float:
        """An estimate of the share of the context that a part takes."""
        room = max(self._limits.truncate_to, 1)
        if isinstance(part, str):
            return len(part) / CHARACTERS_PER_TOKEN / room
        return self._tokenizer.media_tokens(self._layouts[part]) / room

    def _checked(
        self, tokenized: TokenizedPrompt, param: str, can_truncate: bool
    ) -> tuple[list[int], list[OpenMedia]]:
        media, limits = [self._media[part] for part in tokenized.media], self._limits
        if tokenized.tokens is None or self._length(tokenized) >= self._limits.min_refused_length:
            raise overflow_error(tokenized, media, self._tokenizer, limits, param, can_truncate)
        return tokenized.tokens, media
