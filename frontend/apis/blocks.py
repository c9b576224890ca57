"""An answer as a list of blocks, which is how the Responses and Anthropic APIs give it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..outputs import Delta, ToolCall

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Block:
    index: int
    kind: Kind
    text: str = ""  # of a call, its arguments
    call_id: str = ""
    name: str = ""
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"


class Change(NamedTuple):
    what: Literal["start", "more", "stop"]
    block: Block
    text: str = ""  # that "more" adds


class Blocks:
    """One block is open at a time. Take each change before asking for the next.

    A call that began to stream, and then proves malformed or is cut off, stops as "incomplete".
    What the model wrote follows as text, as it would in a chat completion.
    """

    def __init__(self) -> None:
        self.all: list[Block] = []
        self._open: Block | None = None

    def push(self, delta: Delta) -> Iterator[Change]:
        calls = delta.tool_calls
        if (block := self._open) and block.kind == "call":
            if calls and calls[0].id == block.call_id:  # it comes before any text in this delta
                yield from self._complete(calls[0])
                calls = calls[1:]
            elif not (delta.open_call and delta.open_call.id == block.call_id):
                yield from self._stop(complete=False)
        yield from self._write("reasoning", delta.reasoning)
        yield from self._write("text", delta.text)
        for call in calls:
            yield from self._complete(call)
        if delta.open_call:
            yield from self._write_call(delta.open_call)
        if delta.finish_reason:
            if not self.all:
                yield from self._start("text")
            yield from self._stop(complete=delta.finish_reason in ("stop", "tool_calls"))

    def _write(self, kind: Kind, text: str) -> Iterator[Change]:
        if not text:
            return
        if not (self._open and self._open.kind == kind):
            yield from self._start(kind)
        self.all[-1].text += text
        yield Change("more", self.all[-1], text)

    def _write_call(self, call: ToolCall) -> Iterator[Change]:
        if not (self._open and self._open.call_id == call.id):
            yield from self._start("call", call.id, call.name)
        yield from self._write("call", call.arguments[len(self.all[-1].text) :])

    def _complete(self, call: ToolCall) -> Iterator[Change]:
        yield from self._write_call(call)
        yield from self._stop()

    def _start(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Change]:
        yield from self._stop()
        self.all.append(block := Block(len(self.all), kind, "", call_id, name))
        self._open = block
        yield Change("start", block)

    def _stop(self, complete: bool = True) -> Iterator[Change]:
        if block := self._open:
            self._open, block.status = None, "completed" if complete else "incomplete"
            yield Change("stop", block)
