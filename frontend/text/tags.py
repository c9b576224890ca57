"""Finding tags such as <think> in streamed text, where a chunk may end inside one."""

from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ReasoningTags:
    start: str
    end: str
    label: str = ""  # plain text that follows `start`


THINK_TAGS = ReasoningTags(THINK, END_THINK)
CHANNEL_TAGS = ReasoningTags("<|channel>", "<channel|>", "thought")  # Gemma 4's
REASONING_TAGS = (THINK_TAGS, CHANNEL_TAGS)


def hold_back_partial_tag(text: str, tag: str) -> tuple[str, str]:
    """Splits `text` into what is safe to emit, and a tail that may become whitespace and `tag`."""
    start = text.rfind(tag[0])
    if start < 0 or not tag.startswith(text[start:]):
        start = len(text)
    safe = text[:start].rstrip()
    return safe, text[len(safe) :]


def without_partial_tag(text: str, tag: str) -> str:
    """Without any end that may be the beginning of `tag`."""
    lengths = (n for n in range(len(tag), 0, -1) if text.endswith(tag[:n]))
    return text[: len(text) - next(lengths, 0)]
