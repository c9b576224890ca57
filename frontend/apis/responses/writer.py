"""Writes a generation as one response, or as its stream of events."""

import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import asdict, replace

from ...errors import RequestError
from ...outputs import FinishReason
from ...params.options import Options
from ...requests.generation import Generation
from ..blocks import Block, Blocks, Change
from ..openai.errors import Error
from ..openai.errors import error_body as chat_error_body
from ..writer import Event, NamedEvent, StreamWriter
from . import schema as wire
from .body import ResponsesRequest
from .store import ResponseStore

# The engine's errors name a chat's fields.
FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format.json_schema": "text.format",
    "response_format": "text.format",
    ".function": "",
}
EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
CUT_SHORT: dict[FinishReason | None, wire.IncompleteDetails] = {
    "length": wire.IncompleteDetails("max_output_tokens"),
    "repetition": wire.IncompleteDetails("repetition"),
}


def error_body(error: RequestError) -> Error:
    param, message = error.param, error.message
    for theirs, ours in FIELD_NAMES.items():
        if param and theirs in param:
            param = param.replace(theirs, ours)
            message = message if theirs == "messages" else message.replace(theirs, ours)
    return chat_error_body(type(error)(message, param))


class ResponsesWriter(StreamWriter):
    def __init__(
        self,
        model: str,
        body: ResponsesRequest,
        options: Options,
        items: list[Any],
        store: ResponseStore,
    ) -> None:
        self.streams = bool(body.stream)
        self._store, self._items = store, items
        self._key = uuid.uuid4().hex
        self._blocks = Blocks()
        self._sequence = itertools.count()
        self._response = wire.Response(
            id=f"resp_{self._key}",
            created_at=int(time.time()),
            model=model,
            instructions=body.instructions,
            previous_response_id=body.previous_response_id,
            store=body.store is not False and store.capacity > 0,
            max_output_tokens=body.max_output_tokens,
            temperature=body.temperature,
            top_p=body.top_p,
            tools=body.tools or [],
            tool_choice=body.tool_choice or "auto",
            parallel_tool_calls=options.parallel_tool_calls is not False,
            text={"format": {"type": "text"}} | (body.text or {}),
            reasoning=body.reasoning,
            truncation=options.truncation,
            metadata=body.metadata or {},
        )

    async def whole(self, generations: list[Generation]) -> wire.Response:
        with self._storing():
            (answer,) = await generations[0].collect()
            list(self._blocks.push(answer))
            return self._finish(generations[0], answer.finish_reason)

    async def chunks(self, generations: list[Generation]) -> AsyncGenerator[NamedEvent]:
        reason = None
        with self._storing():
            yield self._event("response.created", response=self._response)
            yield self._event("response.in_progress", response=self._response)
            async for delta in generations[0]:
                reason = delta.finish_reason
                for change in self._blocks.push(delta):
                    for event in self._events(change):
                        yield event
            response = self._finish(generations[0], reason)
        yield self._event(f"response.{response.status}", response=response)

    def failure(self, error: RequestError) -> list[Event]:
        """OpenAI's SDK raises only if the error is also nested."""
        detail = error_body(error).error
        failed = replace(self._response, status="failed", output=self._output())
        failed.error = wire.ResponseError("server_error", detail.message)
        return [
            self._event("error", **asdict(detail) | {"type": "error"}, error=detail),
            self._event("response.failed", response=failed),
        ]

    @contextmanager
    def _storing(self) -> Generator[None]:
        if self._response.store:
            self._store.begin(self._response, self._items)
        self._items = []  # so that their images are freed
        try:
            yield
        except BaseException:
            self._store.discard(self._response.id)
            raise

    def _finish(self, generation: Generation, reason: FinishReason | None) -> wire.Response:
        usage, cut = generation.usage, CUT_SHORT.get(reason)
        response = replace(
            self._response,
            status="incomplete" if cut else "completed",
            completed_at=None if cut else int(time.time()),
            incomplete_details=cut,
            output=self._output(),
            truncated=generation.dropped and asdict(generation.dropped),
            usage=wire.ResponseUsage(
                usage.prompt_tokens,
                wire.CacheDetails(usage.cached_tokens, usage.image_tokens),
                usage.completion_tokens,
                wire.ReasoningDetails(usage.reasoning_tokens),
                usage.prompt_tokens + usage.completion_tokens,
            ),
        )
        self._store.finish(response)
        return response

    def _output(self) -> list[wire.OutputItem]:
        return [*map(self._item, self._blocks.all)]

    def _item(self, block: Block, empty: bool = False) -> wire.OutputItem:
        key, status, text = f"{self._key}_{block.index}", block.status, block.text
        if block.kind == "call":
            return wire.FunctionCallItem(f"fc_{key}", status, block.call_id, block.name, text)
        if block.kind == "text":
            return wire.OutputMessage(f"msg_{key}", status, [wire.OutputText(text)] * (not empty))
        return wire.ReasoningItem(f"rs_{key}", status, [wire.ReasoningText(text)] * (not empty))

    def _events(self, change: Change) -> Iterator[NamedEvent]:
        what, block, text = change
        item, name = self._item(block), f"response.{EVENT_NAMES[block.kind]}"
        part = None if isinstance(item, wire.FunctionCallItem) else item.content[0]
        index = {"output_index": block.index}
        place = index | {"item_id": item.id} | ({"content_index": 0} if part else {})
        logprobs = {"logprobs": []} if block.kind == "text" else {}
        if what == "start":
            yield self._event("response.output_item.added", **index, item=self._item(block, True))
            if part:
                yield self._event("response.content_part.added", **place, part=part)
        elif what == "more":
            yield self._event(f"{name}.delta", **place, delta=text, **logprobs)
        else:
            if part:
                yield self._event(f"{name}.done", **place, text=block.text, **logprobs)
                yield self._event("response.content_part.done", **place, part=part)
            else:
                yield self._event(f"{name}.done", **place, name=block.name, arguments=block.text)
            yield self._event("response.output_item.done", **index, item=item)

    def _event(self, name: str, /, **fields: Any) -> NamedEvent:
        return {"type": name, "sequence_number": next(self._sequence), **fields}
