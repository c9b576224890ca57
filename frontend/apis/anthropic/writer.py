"""Writes a generation as one message, or as its stream of events."""

import uuid
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import msgspec
from msgspec import UNSET

from ...errors import ContextLengthExceeded, RequestError
from ...outputs import Delta
from ...params.sampling import SamplingParams
from ...requests.generation import Generation
from ..blocks import Block, Blocks, Change
from ..openai.errors import error_body as chat_error_body
from ..writer import Event, NamedEvent, StreamWriter
from . import schema as wire

SIGNATURE = "unsigned"  # clients send thinking back only if it has one
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# By kind of block, the type of its deltas and their field.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: RequestError) -> wire.MessagesError:
    message = chat_error_body(error).error.message
    if isinstance(error, ContextLengthExceeded):  # clients recognize these words, and compact
        message = f"prompt is too long: {message}"
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    return wire.MessagesError(wire.Problem(kind, message))


class MessageWriter(StreamWriter):
    def __init__(self, model: str, streams: bool, params: SamplingParams) -> None:
        self.streams = streams
        self._id, self._model = f"msg_{uuid.uuid4().hex}", model
        self._stops = params.stop_strings
        self._max_tokens = params.max_completion_tokens or params.max_tokens or 0

    async def whole(self, generations: list[Generation]) -> wire.Reply:
        (generation,), blocks = generations, Blocks()
        (answer,) = await generation.collect()
        list(blocks.push(answer))
        reply = self._reply(generation, [*map(_content, blocks.all)])
        reply.stop_reason, reply.stop_sequence = self._ending(answer, generation)
        return reply

    async def chunks(self, generations: list[Generation]) -> AsyncGenerator[NamedEvent]:
        (generation,), blocks, last = generations, Blocks(), None
        async for delta in generation:
            if last is None:  # only now is it known how much the cache held
                yield {"type": "message_start", "message": self._reply(generation, [])}
            last = delta
            for change in blocks.push(delta):
                for event in _events(change):
                    yield event
        assert last
        reason, sequence = self._ending(last, generation)
        ending = {"stop_reason": reason, "stop_sequence": sequence}
        yield {"type": "message_delta", "delta": ending, "usage": _usage(generation)}
        yield {"type": "message_stop"}

    def failure(self, error: RequestError) -> list[Event]:
        return [msgspec.to_builtins(error_body(error))]

    def _reply(self, generation: Generation, content: list[wire.ContentBlock]) -> wire.Reply:
        truncated = generation.dropped or UNSET
        return wire.Reply(self._id, self._model, content, _usage(generation), truncated)

    def _ending(self, last: Delta, generation: Generation) -> tuple[wire.StopReason, str | None]:
        match last.finish_reason:
            case "tool_calls":
                return "tool_use", None
            case "stop" if last.stop_string in self._stops:
                return "stop_sequence", last.stop_string
            case "stop":
                return "end_turn", None
            case "length" if generation.usage.completion_tokens != self._max_tokens:
                return "model_context_window_exceeded", None
            case _:
                return "max_tokens", None


def _usage(generation: Generation) -> wire.MessageUsage:
    usage = generation.usage
    computed, details = (
        usage.prompt_tokens - usage.cached_tokens,
        wire.ThinkingDetails(usage.reasoning_tokens),
    )
    return wire.MessageUsage(computed, usage.cached_tokens, usage.completion_tokens, details)


def _content(block: Block) -> wire.ContentBlock:
    if block.kind == "call":
        return wire.ToolUseBlock(block.call_id, block.name, msgspec.Raw(block.text or "{}"))
    if block.kind == "reasoning":
        return wire.ThinkingBlock(block.text, SIGNATURE if block.text else "")
    return wire.TextBlock(block.text)


def _events(change: Change) -> Iterator[NamedEvent]:
    what, block, text = change

    def event(name: str, **fields: Any) -> NamedEvent:
        return {"type": f"content_block_{name}", "index": block.index, **fields}

    if what == "start":
        yield event("start", content_block=_content(block))
    elif what == "more":
        kind, field = DELTAS[block.kind]
        yield event("delta", delta={"type": kind, field: text})
    else:
        if block.kind == "reasoning":
            yield event("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        yield event("stop")
