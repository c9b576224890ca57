"""Shrinks a chat's videos so that it fits the context, with room for an answer.

Every video gets the same budget, and one that needs less stays as it is. Budgets come in a few
fixed steps, so a video keeps its frames as the chat grows, and keeps hitting the caches.
"""

import bisect
from dataclasses import replace

from ..chat_messages import Message, media_in
from ..families import VideoHeader
from ..media.opening import OpenMedia
from ..params.options import Options
from .fitting import MediaByPart
from .prompt import TokenLimits
from .reading import Chat
from .tokenizing import PromptTokenizer
from .truncation import shorten

# These are all shares of the context.
STEPS = [share / 2**halvings for halvings in range(12) for share in (3 / 4, 1 / 2)]
ANSWER_SHARE = 1 / 8  # not max_tokens, which /tokenize lacks and clients often set to the context
MIN_SHARE = 1 / 16  # for all videos together; a refusal is better than a glimpse of each
MIN_SHARE_IF_TRUNCATING = 1 / 4  # rather than go below this, old turns are dropped


class VideoBudget:
    """For one prompt, whose media is open."""

    def __init__(
        self,
        tokenizer: PromptTokenizer,
        media: MediaByPart,
        options: Options,
        limits: TokenLimits,
        max_pixel_bytes: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._media = media
        self._literal = bool(options.literal_placeholders)
        self._truncate = options.truncation == "auto"
        self._limits = limits
        self._max_pixel_bytes = max_pixel_bytes
        self._room = int(limits.max_model_len * (1 - ANSWER_SHARE))
        if self._truncate:
            self._room = min(self._room, limits.truncate_to)

    def apply(self, chat: Chat) -> MediaByPart:
        """The same media, with each video within the budget."""
        if not (videos := len(media_in(chat.messages, "video"))):
            return self._media
        share = self._largest_share(chat, chat.messages)
        if self._truncate and share < (least := MIN_SHARE_IF_TRUNCATING / videos):
            shortest = shorten(chat.messages, share=lambda _: 0.0, fits=lambda _: False)
            share = max(share, min(least, self._largest_share(chat, shortest)))
        return {part: self._within(share, opened) for part, opened in self._media.items()}

    def _largest_share(self, chat: Chat, messages: list[Message]) -> float:
        """The largest step at which these messages fit, or else the smallest there is."""
        layouts = {part: opened.layout for part, opened in self._media.items()}
        limit = self._limits.max_model_len
        tokenized = self._tokenizer.chat(messages, chat.variables, layouts, self._literal, limit)

        def fits(share: float) -> bool:
            media = [self._within(share, self._media[part]) for part in tokenized.media]
            tokens = sum(self._tokenizer.media_tokens(each.layout) for each in media)
            pixel_bytes = sum({each.key: each.layout.pixel_bytes for each in media}.values())
            has_memory = pixel_bytes <= self._max_pixel_bytes
            return has_memory and tokenized.text_tokens + tokens <= self._room

        videos = max(len(media_in(messages, "video")), 1)
        steps = [share for share in STEPS if share * videos >= MIN_SHARE]
        return steps[bisect.bisect_left(steps, True, hi=len(steps) - 1, key=fits)]

    def _within(self, share: float, media: OpenMedia) -> OpenMedia:
        video, items = media.header, media.layout.items
        if not isinstance(video, VideoHeader):
            return media
        budget = int(share * self._limits.max_model_len)
        if (cost := self._tokenizer.media_tokens(media.layout)) <= budget:
            return media
        text_per_item = (cost - sum(item.tokens for item in items)) / len(items)
        smaller = media.request.preprocessor.shrink_video(video, budget, text_per_item)
        request = replace(media.request, preprocessor=smaller)
        return replace(media, request=request, layout=smaller.video_layout(video))
