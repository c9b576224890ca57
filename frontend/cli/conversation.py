"""The history of a terminal chat, and the printing of each answer."""

import mimetypes
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import pybase64

from ...engine.errors import VergenceError
from ..errors import InvalidImage
from ..media.pages import split_pages
from ..media.sources import check_length, file_size, read_file
from ..outputs import Answer, Delta
from ..params.sampling import SamplingParams
from ..sync_engine import Engine
from .terminal import note, printable, show

if TYPE_CHECKING:
    from .remote import RemoteEngine

Json = dict[str, Any]
ChatEngine: TypeAlias = "Engine | RemoteEngine"


@dataclass(frozen=True)
class Attachment:
    """An image, a PDF or some of its pages, as a part of a message."""

    name: str
    part: Json  # holds the bytes, so that later changes to the file do not alter the history

    @classmethod
    def read(cls, name: str) -> Self:
        path, pages = split_pages(name)
        check_length(size := file_size(path), "image")
        data = pybase64.b64encode_as_string(read_file(path, size))
        url = f"data:{mimetypes.guess_type(path)[0] or ''};base64,{data}"
        chosen = {"pages": pages} if pages else {}
        return cls(name, {"type": "image_url", "image_url": {"url": url, **chosen}})


class Conversation:
    def __init__(self, engine: ChatEngine, params: SamplingParams, system: str | None) -> None:
        self.history: list[Json] = []
        self.attached: list[Attachment] = []  # for the next question
        self._engine = engine
        self._params = params
        self._system_messages = [{"role": "system", "content": system}] if system else []

    def attach(self, attachment: Attachment) -> None:
        try:
            costs = self._engine.tokenize([{"role": "user", "content": [attachment.part]}]).images
        except VergenceError as error:
            cause = str(error).removeprefix("messages[0].content[0]: ")
            raise InvalidImage(f"{printable(attachment.name)}: {cause}") from None
        self.attached.append(attachment)
        first, tokens = costs[0], sum(cost.tokens for cost in costs)
        extent = f"in {len(costs)} pages" if len(costs) > 1 else f"at {first.width}x{first.height}"
        note(f"{attachment.name}: {tokens:,} tokens {extent}")

    def ask(self, question: str) -> None:
        """Prints the answer. A partial answer joins the history too, unless it is empty."""
        parts = [*(image.part for image in self.attached), {"type": "text", "text": question}]
        user_message = {"role": "user", "content": parts if self.attached else question}
        messages, answer = [*self._system_messages, *self.history, user_message], Answer()
        try:
            with closing(self._engine.chat(messages, self._params)) as deltas:
                _print_answer(deltas, answer)
        finally:
            if answer.text or answer.finish_reason:
                self.history += [user_message, {"role": "assistant", "content": answer.text}]
                self.attached = []


def _print_answer(deltas: Iterable[Delta], answer: Answer) -> None:
    """Accumulates into `answer`. Its text goes to stdout; reasoning and statistics to stderr."""
    sent_at, first_at, first_delta_tokens = time.monotonic(), None, 0
    try:
        for delta in deltas:
            if first_at is None:
                first_at, first_delta_tokens = time.monotonic(), len(delta.token_ids) or 1
            if delta.reasoning:
                note(delta.reasoning, end="")
            if not answer.text:
                # Many models start with a space, which the chat template would double next turn.
                delta.text = delta.text.lstrip()
                if delta.text and answer.reasoning:
                    note("")
            answer.extend(delta)
            answer.usage = delta.usage
            show(delta.text)
    finally:
        if answer.text:
            show("\n")
        elif answer.reasoning:
            note("")
    assert first_at is not None
    note(_stats_line(answer, first_at - sent_at, time.monotonic() - first_at, first_delta_tokens))


def _stats_line(answer: Answer, ttft_s: float, decode_s: float, first_delta_tokens: int) -> str:
    """The decode speed leaves out the first delta, whose time is the TTFT."""
    figures = [f"first token in {ttft_s:.2f} s"]
    if usage := answer.usage:
        tokens = f"{usage.prompt_tokens:,} tokens in ({usage.cached_tokens:,} cached)"
        figures.insert(0, f"{tokens}, {usage.completion_tokens:,} out")
        if usage.completion_tokens > first_delta_tokens:
            figures.append(
                f"{(usage.completion_tokens - first_delta_tokens) / decode_s:,.1f} tokens/s"
            )
    if answer.finish_reason == "length":
        figures.append("token limit reached")
    elif answer.finish_reason == "repetition":
        figures.append("ended in a loop")
    return " | ".join(figures)
