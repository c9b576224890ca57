"""What the prompt builder takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from ...engine.protocol import EncoderItem, MediaSpan
from ..errors import InvalidValue
from ..media import ImageSource
from ..media.decoded import DecodedMedia
from .message_reader import MessageReader

DEFAULT_RESERVED_TOKENS = 256
MAX_COUNTED_TOKENS = 1 << 20


@dataclass(frozen=True)
class ChatInput:
    messages: Sequence[Any]  # as the caller gave them, not yet validated
    reader: Callable[[], MessageReader] = MessageReader  # for the form that they are in


@dataclass(frozen=True)
class RawInput:
    prompt: str | list[int]  # with a placeholder for each image
    images: Sequence[ImageSource] = ()
    is_plain_text: bool = False  # if so, a control token that it spells out stays text


PromptInput = ChatInput | RawInput


def text_or_chat(
    prompt: str | Sequence[dict[str, Any]], images: Sequence[ImageSource]
) -> PromptInput:
    """For callers that take either a raw text and its images, or messages."""
    if isinstance(prompt, str):
        return RawInput(prompt, images)
    if images:
        raise InvalidValue("images go with a raw prompt. Put them in the messages.", "images")
    return ChatInput(prompt)


@dataclass(frozen=True)
class TokenLimits:
    max_model_len: int
    max_tokens: int | None = None  # of the answer, if the request says
    count_only: bool = False  # decodes nothing, gives no spans, and may exceed max_model_len
    embeds: bool = False  # no answer follows, and the tokenizer's own last token is added

    @property
    def min_refused_length(self) -> int:
        """A prompt of this many tokens or more is refused."""
        if self.count_only:
            return max(2 * self.max_model_len, MAX_COUNTED_TOKENS)
        return self.max_model_len + self.embeds

    @property
    def truncate_to(self) -> int:
        """The length that leaves room for the answer, which gets at most half of the context."""
        reserved = min(self.max_tokens or DEFAULT_RESERVED_TOKENS, self.max_model_len // 2)
        return self.max_model_len - max(reserved, 1)


class Dropped(Struct, frozen=True):
    """What truncation removed."""

    messages: int
    images: int
    tokens: int  # a lower bound if there was too much text to count, or too many images to open


@dataclass(eq=False)
class Prompt:
    tokens: list[int]
    spans: list[MediaSpan] = field(default_factory=list)
    media: DecodedMedia | None = None
    # Here and below, "image" includes videos, and its tokens include the markers between tiles.
    image_sizes: list[tuple[int, int]] = field(default_factory=list)  # once resized
    tokens_per_image: list[int] = field(default_factory=list)
    opens_reasoning: bool = False  # whether the prompt ends inside <think>
    dropped: Dropped | None = None
    prediction: list[int] = field(default_factory=list)  # from the text layer of its PDFs' pages

    @property
    def items(self) -> list[EncoderItem]:
        return self.media.items if self.media else []

    @property
    def image_tokens(self) -> int:
        return sum(self.tokens_per_image)

    def release(self) -> None:
        """Drops the media, and returns its bytes to the budgets. Safe to call again."""
        if self.media:
            self.media.release()
