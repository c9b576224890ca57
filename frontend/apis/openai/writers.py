"""Writes a request's generations as one response, or as a stream of chunks."""

import asyncio
import time
import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

from msgspec import UNSET, Struct
from msgspec.structs import astuple, replace

from ...errors import RequestError
from ...outputs import Answer, Delta, Logprob, Usage
from ...prompts import Dropped
from ...requests.generation import Generation, interleave, join
from ..writer import Event, StreamWriter
from . import responses as wire
from .errors import error_body

Counts = TypeVar("Counts", Usage, Dropped)


class Extras(NamedTuple):
    """vLLM's additions to a response."""

    token_ids: bool = False
    tokens_as_ids: bool = False  # logprobs name a token "token_id:N"
    continuous_usage: bool = False  # every chunk has its prompt's usage so far


NO_EXTRAS = Extras()


class ResponseWriter(StreamWriter):
    """For one request. Choice `i * n + j` is answer `j` to prompt `i`."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[Any]  # the Struct of a whole response
    CHUNK: ClassVar[Any]
    END_OF_STREAM = b"[DONE]"

    def __init__(
        self,
        model: str,
        streams: bool = False,
        include_usage: bool = False,
        extras: Extras = NO_EXTRAS,
    ) -> None:
        self.streams = streams
        self._extras = extras
        self._include_usage = include_usage
        self._envelope = f"{self.ID_PREFIX}-{uuid.uuid4().hex}", int(time.time()), model

    async def whole(self, generations: list[Generation]) -> Struct:
        answers = await join(generations)
        dropped = [generation.dropped for generation in generations if generation.dropped]
        choices, truncated = [], _total(dropped) if dropped else UNSET
        for answer in answers:
            choices.append(self._choice(answer))
            await asyncio.sleep(0)  # logprobs are slow to convert, and other streams are waiting
        response = self.WHOLE(*self._envelope, choices, _usage(generations), truncated)
        if self._extras.token_ids:
            for choice, answer in zip(choices, answers, strict=True):
                choice.token_ids = answer.token_ids
            self._add_prompt_ids(response, generations)
        return response

    async def chunks(self, generations: list[Generation]) -> AsyncGenerator[Struct]:
        n = generations[0].choices
        token_ids, _, continuous_usage = self._extras
        for index in range(len(generations) * n):
            generation = generations[index // n]
            usage = _usage([generation]) if continuous_usage else UNSET
            choices, truncated = [self._first_chunk_choice(index)], generation.dropped or UNSET
            chunk = self.CHUNK(*self._envelope, choices, usage, truncated)
            if token_ids:
                self._add_prompt_ids(chunk, [generation])
            yield chunk
        is_worth_a_chunk = _has_content_or_ids if token_ids else _has_content
        async for delta in interleave(generations):
            is_plain_text = delta.text and not delta.tool_calls
            pieces = (
                (delta,) if is_plain_text else filter(is_worth_a_chunk, _split_tool_calls(delta))
            )
            for piece in pieces:
                chunk = self.CHUNK(*self._envelope, [self._chunk_choice(piece)])
                if token_ids:
                    chunk.choices[0].token_ids = piece.token_ids
                if continuous_usage:
                    chunk.usage = _usage([generations[delta.choice // n]])
                yield chunk
        if self._include_usage:
            yield self.CHUNK(*self._envelope, [], _usage(generations))

    def failure(self, error: RequestError) -> list[Event]:
        return [error_body(error)]

    def _add_prompt_ids(self, response: Any, generations: list[Generation]) -> None:
        """To a response or a first chunk, whose choices are the answers to these generations."""
        for index, choice in enumerate(response.choices):
            choice.prompt_token_ids = generations[index // generations[0].choices].prompt_token_ids

    def _token_name(self, token: Logprob) -> str:
        return f"token_id:{token.token_id}" if self._extras.tokens_as_ids else token.text

    @abstractmethod
    def _choice(self, answer: Answer) -> Any: ...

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
        reasoning = answer.reasoning or UNSET
        message = wire.AssistantMessage("assistant", content, reasoning, reasoning, calls or UNSET)
        return wire.ChatChoice(answer.choice, message, self._logprobs(answer), answer.finish_reason)

    def _first_chunk_choice(self, index: int) -> wire.ChatChunkChoice:
        return wire.ChatChunkChoice(index, wire.ChatDelta(role="assistant", content=""))

    def _chunk_choice(self, delta: Delta) -> wire.ChatChunkChoice:
        calls = [
            wire.DeltaToolCall(call.id, wire.FunctionCall(call.name, call.arguments), call.index)
            for call in delta.tool_calls
        ]
        reasoning = delta.reasoning or UNSET
        piece = wire.ChatDelta(
            content=delta.text,
            reasoning=reasoning,
            reasoning_content=reasoning,
            tool_calls=calls or UNSET,
        )
        return wire.ChatChunkChoice(delta.choice, piece, self._logprobs(delta), delta.finish_reason)

    def _add_prompt_ids(self, response: Any, generations: list[Generation]) -> None:
        if len(generations) > 1:
            super()._add_prompt_ids(response, generations)
        else:
            response.prompt_token_ids = generations[0].prompt_token_ids

    def _logprobs(self, delta: Delta) -> wire.ChatLogprobs | None:
        return (
            wire.ChatLogprobs(list(map(self._logprob, delta.logprobs))) if delta.logprobs else None
        )

    def _logprob(self, token: Logprob) -> wire.TokenLogprob:
        name = self._token_name
        top = [wire.TopLogprob(name(x), x.logprob, list(x.bytes)) for x in token.alternatives]
        return wire.TokenLogprob(name(token), token.logprob, list(token.bytes), top)


class TextWriter(ResponseWriter):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", wire.Completion, wire.CompletionChunk

    @cached_property
    def _offsets(self) -> Counter[int]:
        """Characters so far, by choice."""
        return Counter()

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
        name = self._token_name
        return wire.TextLogprobs(
            [name(token) for token in tokens],
            [token.logprob for token in tokens],
            # The sampled token is always there, and wins over another that has the same text.
            [{name(x): x.logprob for x in [*token.alternatives, token]} for token in tokens],
            offsets,
        )


def _split_tool_calls(delta: Delta) -> list[Delta]:
    """OpenAI's SDK reports a call only when a later chunk follows it."""
    if not delta.tool_calls:
        return [delta]
    return [
        replace(delta, tool_calls=[], finish_reason=None),
        *(Delta(choice=delta.choice, tool_calls=[call]) for call in delta.tool_calls),
        Delta(choice=delta.choice, finish_reason=delta.finish_reason),
    ]


def _has_content(delta: Delta) -> bool:
    return any((delta.text, delta.reasoning, delta.tool_calls, delta.logprobs, delta.finish_reason))


def _has_content_or_ids(delta: Delta) -> bool:
    return bool(delta.token_ids) or _has_content(delta)


def _usage(generations: list[Generation]) -> wire.CompletionUsage:
    usage = _total([generation.usage for generation in generations])
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    of_prompt = wire.PromptTokensDetails(usage.cached_tokens, usage.image_tokens)
    of_completion = wire.CompletionTokensDetails(
        usage.reasoning_tokens, usage.accepted_prediction_tokens, usage.rejected_prediction_tokens
    )
    return wire.CompletionUsage(prompt, completion, prompt + completion, of_prompt, of_completion)


def _total(counts: list[Counts]) -> Counts:
    return type(counts[0])(*map(sum, zip(*map(astuple, counts), strict=True)))
