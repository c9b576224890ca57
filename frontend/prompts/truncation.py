"""Shortens a conversation from its old end.

First whole turns go. Then, in an agent's one long turn, the oldest images, and last the oldest
tool calls with their results. System messages, the last question and the newest step always stay.

Cuts fall only at fixed marks, measured from the conversation's start. The marks do not move as it
grows, so successive requests share a prefix, and keep hitting the prefix cache.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from ..chat_messages import MediaPart, Message, Part, media_in

Place = TypeVar("Place")

MARK_SPACING = 0.25  # of the capacity


@dataclass(frozen=True)
class Cut:
    turns_before: int = 0  # messages before this index go
    images: int = 0  # so do this many of the first images after the question
    steps_before: int = 0  # and the messages between the question and this index


def shorten(
    messages: list[Message],
    share: Callable[[Part], float],
    fits: Callable[[list[Message]], bool],
) -> list[Message]:
    """The longest version that fits, or else the shortest there is.

    `share` estimates a part's share of the capacity. It only spaces the cuts.
    """
    question = max((i for i, m in enumerate(messages) if m.role == "user"), default=-1)
    cuts = [Cut(), *_cuts(messages, question, share)]
    first_fit = bisect.bisect_left(cuts, True, key=lambda c: fits(_apply(c, messages, question)))
    return _apply(cuts[min(first_fit, len(cuts) - 1)], messages, question)


def _cuts(messages: list[Message], question: int, share: Callable[[Part], float]) -> Iterator[Cut]:
    """Each removes all that the one before it did, and more."""
    shares = [sum(map(share, [*m.texts(), *m.media])) for m in messages]
    before = [0.0, *itertools.accumulate(shares)]
    # A cut must not separate a tool's result from the assistant message that called it.
    clean = [True] * (len(messages) + 1)
    for i, message in reversed(list(enumerate(messages))):
        clean[i] = message.role == "assistant" or (message.role != "tool" and clean[i + 1])

    cut = Cut()
    turns = [i for i in range(1, question + 1) if messages[i].role == "user" and clean[i]]
    for index in _at_marks((i, before[i]) for i in turns):
        yield (cut := replace(cut, turns_before=index))

    steps = [i for i in range(question + 1, len(messages)) if messages[i].role == "assistant"]
    if not steps:
        return
    old_images = media_in(_without_system(messages[question + 1 : steps[-1]]))
    for count in _at_marks(enumerate(itertools.accumulate(map(share, old_images)), start=1)):
        yield (cut := replace(cut, images=count))

    text_before = [0.0, *itertools.accumulate(sum(map(share, m.texts())) for m in messages)]
    for index in _at_marks((i, text_before[i]) for i in steps[1:] if clean[question + 1]):
        yield replace(cut, steps_before=index)


def _at_marks(places: Iterable[tuple[Place, float]]) -> Iterator[Place]:
    """Takes (place, share before it) pairs. Yields the first past each mark, and the last."""
    marks_passed, skipped = 0, []
    for place, before in places:
        if before // MARK_SPACING > marks_passed:
            marks_passed, skipped = before // MARK_SPACING, []
            yield place
        else:
            skipped = [place]
    yield from skipped


def _without_system(messages: list[Message]) -> list[Message]:
    return [message for message in messages if message.role != "system"]


def _apply(cut: Cut, messages: list[Message], question: int) -> list[Message]:
    removed = set(media_in(_without_system(messages[question + 1 :]))[: cut.images])
    return [
        _without(removed, message) if removed else message
        for i, message in enumerate(messages)
        if message.role == "system" or not (i < cut.turns_before or question < i < cut.steps_before)
    ]


def _without(images: set[MediaPart], message: Message) -> Message:
    parts = (
        f"[{p.kind} removed]" if isinstance(p, MediaPart) and p in images else p
        for p in message.parts
    )
    return replace(message, parts=tuple(parts))
