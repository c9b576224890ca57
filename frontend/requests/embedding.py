"""Turns what is to be embedded into prompts, and a worker's vector into what was asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...engine.specs.pooling import PoolingSpec
from ..chat_messages import Message
from ..errors import InvalidValue
from ..params.options import Options
from ..params.sampling import SamplingParams
from ..prompts import ChatInput, PromptInput, RawInput
from ..prompts.message_reader import MessageReader
from ..telemetry.trace import RequestTrace
from .generation import Generation
from .request import GenerationRequest

Vector = NDArray[np.float32]

NO_SAMPLING = SamplingParams(max_tokens=1, temperature=0)


@dataclass(frozen=True)
class VectorShape:
    dimensions: int
    normalize: bool

    def vector_of(self, generation: Generation) -> Vector:
        vector = np.frombuffer(generation.embedding, np.float32)[: self.dimensions]
        length = float(np.linalg.norm(vector.astype(np.float64))) if self.normalize else 1.0
        return vector / np.float32(length or 1)


@dataclass(frozen=True)
class Embedder:
    pooling: PoolingSpec
    width: int

    def shape(self, dimensions: int | None, normalize: bool | None) -> VectorShape:
        if dimensions is not None and not 0 < dimensions <= self.width:
            raise InvalidValue(f"dimensions must be from 1 to {self.width}.", "dimensions")
        normalize = self.pooling.normalize if normalize is None else normalize
        return VectorShape(dimensions or self.width, normalize)

    def request(
        self, items: Sequence[Any], options: Options, trace: RequestTrace, list_field: str | None
    ) -> GenerationRequest:
        """An item is a text, token ids or a conversation."""
        if options.add_generation_prompt is None and not options.continue_final_message:
            options = replace(options, add_generation_prompt=self.pooling.add_generation_prompt)
        inputs = [*map(self._input, items)]
        return GenerationRequest(inputs, NO_SAMPLING, options, trace, list_field, embeds=True)

    def _input(self, item: Any) -> PromptInput:
        if isinstance(item, str) and self.pooling.as_chat:
            item = [{"role": "user", "content": item}]
        if isinstance(item, str):
            return RawInput(item and self.pooling.instruction + item, is_plain_text=True)
        if isinstance(item, list) and not (item and isinstance(item[0], dict)):
            return RawInput(item)
        return ChatInput(item, partial(_ContentReader, self.pooling.instruction))


class _ContentReader(MessageReader):
    def __init__(self, instruction: str) -> None:
        super().__init__()
        self._instruction = instruction

    def read(self, messages: Any) -> list[Message]:
        read = super().read(messages)
        if not any(message.parts for message in read if message.role != "system"):
            raise InvalidValue("There is nothing to embed. Give a text or an image.", "messages")
        if self._instruction and read[0].role != "system":
            return [Message("system", (self._instruction,), "messages"), *read]
        return read
