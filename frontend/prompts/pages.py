"""Replaces each document in a prompt by one image for each of its pages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..chat_messages import MediaPart, Message
from .reading import Chat
from .tokenizing import PromptTokenizer, TokenizedPrompt

PagesByPart = Mapping[MediaPart, Sequence[MediaPart]]  # of the documents with several


def with_pages(
    content: Chat | TokenizedPrompt, pages: PagesByPart, tokenizer: PromptTokenizer, literal: bool
) -> Chat | TokenizedPrompt:
    if isinstance(content, TokenizedPrompt):
        groups = [pages.get(part, [part]) for part in content.media]
        tokens = content.tokens and tokenizer.repeat_images(content.tokens, map(len, groups))
        media = [page for group in groups for page in group]
        text_tokens = len(tokens) - len(media) if tokens else content.text_tokens
        return TokenizedPrompt(tokens, text_tokens, media, content.texts)

    def expanded(message: Message) -> Message:
        if pages.keys().isdisjoint(message.media):
            return message
        if not literal:  # a typed placeholder stands for the whole document
            (message,) = tokenizer.place_images([message])
        groups = (
            [part] if isinstance(part, str) else pages.get(part, [part]) for part in message.parts
        )
        return replace(message, parts=tuple(part for group in groups for part in group))

    messages = list(map(expanded, content.messages))
    whole = content.original is content.messages
    return Chat(
        messages if whole else list(map(expanded, content.original)), messages, content.variables
    )
