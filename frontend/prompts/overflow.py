"""The refusal of a prompt that does not fit, with what would make it fit."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable
from operator import methodcaller

from ..errors import ContextLengthExceeded
from ..families import Layout, Preprocessor
from ..media.opening import OpenMedia
from .placeholders import counted
from .prompt import TokenLimits
from .tokenizing import PromptTokenizer, TokenizedPrompt

# A data URL, or the first bytes of a JPEG, PNG, GIF or WebP file.
BASE64_IMAGE = re.compile(r"(;base64,|/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/\\-]{64}")
SEARCHED_CHARACTERS = 1 << 20
FRAME_CHOICES = [1 << power for power in range(9, 0, -1)]
PIXEL_CHOICES = [1 << power for power in range(26, 9, -1)]


def overflow_error(
    tokenized: TokenizedPrompt,
    images: list[OpenMedia],
    tokenizer: PromptTokenizer,
    limits: TokenLimits,
    param: str,
    can_truncate: bool,
) -> ContextLengthExceeded:
    cost, limit = tokenizer.media_tokens, limits.max_model_len
    costs = [cost(image.layout) for image in images]
    total = tokenized.text_tokens + sum(costs)
    bound = "at least " if tokenized.tokens is None else ""
    # Clients recognize an overflow by the wording of this first sentence, which is OpenAI's.
    message = (
        f"This model's maximum context length is {limit} tokens. However, your request has "
        f"{bound}{total} input tokens"
    )
    message += "." if limits.embeds else ", and the answer needs at least 1."
    if images:
        message += (
            f" The text has {bound}{tokenized.text_tokens} tokens, and {_count_by_kind(images)} "
            f"{sum(costs)} ({_itemize(costs)})."
        )
    if _holds_base64_image(tokenized.texts):
        home = "an image_url part" if param == "messages" else "the images field"
        message += f" The text holds base64 image data, which belongs in {home}."
    # A part's own settings would override those that are suggested for the request.
    own = {part.param for part in tokenized.media if part.settings and part.settings.has_numbers}
    others = [image for image in images if image.request.param not in own]
    room = limit - 1 - total + sum(cost(image.layout) for image in others)
    fixes = _image_fixes(others, cost, room, chat=param == "messages")
    if own and tokenized.text_tokens < limit - 1:
        fixes.append(f"lower the size or the frames that {min(own)} asks for")
    fixes.append("shorten the text or send fewer images" if images else "shorten the text")
    if can_truncate:
        fixes.append('set truncation to "auto" to drop the oldest turns')
    return ContextLengthExceeded(f"{message} To make it fit, {', or '.join(fixes)}.", param)


def _count_by_kind(media: list[OpenMedia]) -> str:
    kinds = Counter(medium.request.kind for medium in media)
    return " and ".join(counted(count, kind) for kind, count in kinds.items())


def _itemize(costs: list[int]) -> str:
    runs = [(len(list(run)), cost) for cost, run in itertools.groupby(costs)]
    return " + ".join(f"{count} x {cost}" if count > 1 else str(cost) for count, cost in runs)


def _holds_base64_image(texts: list[str]) -> bool:
    longest = sorted(texts, key=len)[-4:]
    return any(BASE64_IMAGE.search(text, 0, SEARCHED_CHARACTERS) for text in longest)


def _image_fixes(
    images: list[OpenMedia], cost: Callable[[Layout], int], room: int, chat: bool
) -> list[str]:
    def fits(change: Callable[[Preprocessor], Preprocessor]) -> bool:
        try:
            layouts = [change(i.request.preprocessor).layout_of(i.header) for i in images]
        except ValueError:  # more than this server allows
            return False
        return sum(map(cost, layouts)) <= room

    fixes = []
    if images and room > 0 and images[0].request.preprocessor.imports_torch:
        fixes.append("set max_pixels in mm_processor_kwargs, if smaller images take fewer tokens")
    elif images and room > 0:
        most_frames = max(len(image.layout.frames) for image in images)
        frame_choices = [count for count in FRAME_CHOICES if count < most_frames]
        for name, choices in [("max_pixels", PIXEL_CHOICES), ("num_frames", frame_choices)]:
            for kwargs in ({name: choice} for choice in choices):
                if fits(methodcaller("configure", kwargs)):
                    fixes.append(f"set mm_processor_kwargs to {json.dumps(kwargs)}")
                    break
        if chat and fits(methodcaller("low_detail")):
            fixes.append('set the detail of each image to "low"')
    return fixes
