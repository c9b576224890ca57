"""Writes a request's generations as one response, or as a stream of chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from typing import Any, ClassVar, TypeVar

from msgspec import UNSET, Struct
from msgspec.structs import astuple, replace

from ...outputs import Answer, Delta, Logprob, Usage
from ...prompts import Dropped
from ...requests.generation import Generation, interleave, join
from . import responses as wire

Counts = TypeVar("Counts", Usage, Dropped)


class ResponseWriter(ABC):
    """For one request. Choice `i * n + j` is answer `j` to prompt `i`."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[Any]  # the Struct of a whole response
    CHUNK: ClassVar[Any]
    END_OF_STREAM = b"[DONE]"

    def __init__(self, model: str, streams: bool = False, include_usage: bool = False) -> None:
        self.streams = streams
        self._include_usage = include_usage
        self._envelope = f"{self.ID_PREFIX}-{uuid.uuid4().hex}", int(time.time()), model

    async def whole(self, generations: list[Generation]) -> Struct:
        answers = await join(generations)
        dropped = [generation.dropped for generation in generations if generation.dropped]
        choices, truncated = list(map(self._choice, answers)), _total(dropped) if dropped else UNSET
        return self.WHOLE(*self._envelope, choices, _usage(generations), truncated)

    async def chunks(self, generations: list[Generation]) -> AsyncGenerator[Struct]:
        n = generations[0].choices
        for index in range(len(generations) * n):
            truncated = generations[index // n].dropped or UNSET
            yield self.CHUNK(*self._envelope, [self._first_chunk_choice(index)], UNSET, truncated)
        async for delta in interleave(generations):
            for piece in _split_tool_calls(delta):
                yield self.CHUNK(*self._envelope, [self._chunk_choice(piece)])
        if self._include_usage:
            yield self.CHUNK(*self._envelope, [], _usage(generations))

    @abstractmethod
    def _choice(self, answer: Answer) -> Struct: ...

    @abstractmethod
    def _first_chunk_choice(self, index: int) -> Struct: ...

    @abstractmethod
    def _chunk_choice(self, delta: Delta) -> Struct: ...


class ChatWriter(ResponseWriter):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", wire.ChatCompletion, wire.ChatCompletionChunk

    def _choice(self, answer: Answer) -> wire.ChatChoice:
        assert answer.finish_reason
        calls = [
            wire.MessageToolCall(call.id, wire.FunctionCall(call.name, call.arguments))
            for call in answer.tool_calls
        ]
        content = (answer.text or None) if calls else answer.text
        message = wire.AssistantMessage(
            "assistant", content, answer.reasoning or UNSET, calls or UNSET
        )
        return wire.ChatChoice(answer.choice, message, _chat_logprobs(answer), answer.finish_reason)

    def _first_chunk_choice(self, index: int) -> wire.ChatChunkChoice:
        return wire.ChatChunkChoice(index, wire.ChatDelta(role="assistant", content=""))

    def _chunk_choice(self, delta: Delta) -> wire.ChatChunkChoice:
        calls = [
            wire.DeltaToolCall(call.id, wire.FunctionCall(call.name, call.arguments), call.index)
            for call in delta.tool_calls
        ]
        piece = wire.ChatDelta(
            content=delta.text,
            reasoning_content=delta.reasoning or UNSET,
            tool_calls=calls or UNSET,
        )
        return wire.ChatChunkChoice(delta.choice, piece, _chat_logprobs(delta), delta.finish_reason)


class TextWriter(ResponseWriter):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", wire.Completion, wire.CompletionChunk

    def __init__(self, model: str, streams: bool = False, include_usage: bool = False) -> None:
        super().__init__(model, streams, include_usage)
        self._offsets: Counter[int] = Counter()  # characters so far, by choice

    def _choice(self, answer: Answer) -> wire.TextChoice:
        assert answer.finish_reason
        logprobs = self._logprobs(answer)
        return wire.TextChoice(answer.choice, answer.text, logprobs, answer.finish_reason)

    def _first_chunk_choice(self, index: int) -> wire.TextChunkChoice:
        return wire.TextChunkChoice(index, "")

    def _chunk_choice(self, delta: Delta) -> wire.TextChunkChoice:
        logprobs = self._logprobs(delta)
        return wire.TextChunkChoice(delta.choice, delta.text, logprobs, delta.finish_reason)

    def _logprobs(self, delta: Delta) -> wire.TextLogprobs | None:
        if not (tokens := delta.logprobs):
            return None
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[delta.choice])
            # A token may hold part of a character, so count the bytes that begin one.
            self._offsets[delta.choice] += sum(byte & 0xC0 != 0x80 for byte in token.bytes)
        return wire.TextLogprobs(
            [token.text for token in tokens],
            [token.logprob for token in tokens],
            [{other.text: other.logprob for other in token.alternatives} for token in tokens],
            offsets,
        )


def _split_tool_calls(delta: Delta) -> Iterator[Delta]:
    """The pieces worth a chunk. OpenAI's SDK reports a call only when a later chunk follows it."""
    pieces = [delta]
    if delta.tool_calls:
        pieces = [
            replace(delta, tool_calls=[], finish_reason=None),
            *(Delta(choice=delta.choice, tool_calls=[call]) for call in delta.tool_calls),
            Delta(choice=delta.choice, finish_reason=delta.finish_reason),
        ]
    return filter(_has_content, pieces)


def _has_content(delta: Delta) -> bool:
    return any((delta.text, delta.reasoning, delta.tool_calls, delta.logprobs, delta.finish_reason))


def _chat_logprobs(delta: Delta) -> wire.ChatLogprobs | None:
    return wire.ChatLogprobs(list(map(_token_logprob, delta.logprobs))) if delta.logprobs else None


def _token_logprob(token: Logprob) -> wire.TokenLogprob:
    top = [wire.TopLogprob(x.text, x.logprob, list(x.bytes)) for x in token.alternatives]
    return wire.TokenLogprob(token.text, token.logprob, list(token.bytes), top)


def _usage(generations: list[Generation]) -> wire.CompletionUsage:
    usage = _total([generation.usage for generation in generations])
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    details = wire.PromptTokensDetails(usage.cached_tokens, usage.image_tokens)
    return wire.CompletionUsage(prompt, completion, prompt + completion, details)


def _total(counts: list[Counts]) -> Counts:
    return type(counts[0])(*map(sum, zip(*map(astuple, counts), strict=True)))
