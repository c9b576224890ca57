"""Answers and errors as OpenAI's API spells them."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec.structs import replace

from ...errors import RequestError
from ...outputs import Answer, Delta, Logprob, ToolCall, Usage
from ...prompts import Dropped

Json = dict[str, Any]


def error_json(error: RequestError) -> Json:
    # A message may quote the request, whose text need not be valid Unicode.
    message = error.message.encode(errors="replace").decode()
    return {
        "error": {"message": message, "type": error.type, "param": error.param, "code": error.code}
    }


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "image_tokens": usage.image_tokens,
        },
    }


def _has_news(delta: Delta) -> bool:
    return any((delta.text, delta.reasoning, delta.tool_calls, delta.logprobs, delta.finish_reason))


def _call_json(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


class Format(ABC):
    """The JSON of one response, whole or in chunks."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, model: str) -> None:
        self._envelope = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, answers: list[Answer], usage: Usage, dropped: Dropped | None) -> Json:
        choices = [self._choice(answer, self._whole_content(answer)) for answer in answers]
        return self._response(
            self.WHOLE_OBJECT, choices, usage=usage_json(usage), truncated=dropped
        )

    def opening_chunk(self, index: int, dropped: Dropped | None) -> Json:
        choice = self._choice(Delta(choice=index), self._opening_content())
        return self._response(self.CHUNK_OBJECT, [choice], truncated=dropped)

    def chunks(self, delta: Delta) -> Iterator[Json]:
        """OpenAI's stream helper reports a call as done only when a later chunk follows it."""
        pieces = [delta]
        if delta.tool_calls:
            pieces = [
                replace(delta, tool_calls=[], finish_reason=None),
                *(Delta(choice=delta.choice, tool_calls=[call]) for call in delta.tool_calls),
                Delta(choice=delta.choice, finish_reason=delta.finish_reason),
            ]
        for piece in pieces:
            if _has_news(piece):
                choice = self._choice(piece, self._chunk_content(piece))
                yield self._response(self.CHUNK_OBJECT, [choice])

    def usage_chunk(self, usage: Usage) -> Json:
        return self._response(self.CHUNK_OBJECT, [], usage=usage_json(usage))

    def _response(self, kind: str, choices: list[Json], **extras: object) -> Json:
        present = {name: value for name, value in extras.items() if value is not None}
        return {**self._envelope, "object": kind, "choices": choices, **present}

    def _choice(self, delta: Delta, content: Json) -> Json:
        logprobs = self._logprobs_json(delta) if delta.logprobs else None
        return {
            "index": delta.choice,
            **content,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    @abstractmethod
    def _whole_content(self, answer: Answer) -> Json: ...

    @abstractmethod
    def _opening_content(self) -> Json: ...

    @abstractmethod
    def _chunk_content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs_json(self, delta: Delta) -> Json: ...


class ChatFormat(Format):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_content(self, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.tool_calls:
            message["content"] = answer.text or None
            message["tool_calls"] = [_call_json(call) for call in answer.tool_calls]
        return {"message": message}

    def _opening_content(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _chunk_content(self, delta: Delta) -> Json:
        piece: Json = {"content": delta.text}
        if delta.reasoning:
            piece["reasoning_content"] = delta.reasoning
        if calls := delta.tool_calls:
            piece["tool_calls"] = [{"index": call.index, **_call_json(call)} for call in calls]
        return {"delta": piece}

    def _logprobs_json(self, delta: Delta) -> Json:
        def entry(token: Logprob) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": list(token.bytes)}

        return {
            "content": [
                entry(token) | {"top_logprobs": [entry(other) for other in token.alternatives]}
                for token in delta.logprobs
            ]
        }


class CompletionFormat(Format):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._offsets: Counter[int] = Counter()  # characters so far, by choice

    def _whole_content(self, answer: Answer) -> Json:
        return {"text": answer.text}

    def _opening_content(self) -> Json:
        return {"text": ""}

    def _chunk_content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs_json(self, delta: Delta) -> Json:
        offsets = []
        for token in delta.logprobs:
            offsets.append(self._offsets[delta.choice])
            self._offsets[delta.choice] += sum(byte & 0xC0 != 0x80 for byte in token.bytes)
        return {
            "tokens": [token.text for token in delta.logprobs],
            "token_logprobs": [token.logprob for token in delta.logprobs],
            "top_logprobs": [
                {other.text: other.logprob for other in token.alternatives}
                for token in delta.logprobs
            ],
            "text_offset": offsets,
        }
