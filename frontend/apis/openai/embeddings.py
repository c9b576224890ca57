"""/v1/embeddings: OpenAI's, with vLLM's `messages` for images."""

import asyncio
from typing import Annotated, Any, ClassVar, Literal

import pybase64
from msgspec import Meta, Struct

from ...errors import InvalidValue
from ...params.options import PromptFields
from ...params.sampling import PositiveCount
from ...requests.embedding import VectorShape
from ...requests.generation import Generation, join
from ..verdicts import EMBEDDINGS
from ..writer import Writer
from .bodies import Conversation
from .responses import PromptTokensDetails

MAX_INPUTS = 2048
INPUT_FORMS = {"type": "array", "items": {"type": ["string", "integer", "array"]}}


class EmbeddingRequest(Struct, frozen=True, kw_only=True):
    """Embed texts, or conversations with images."""

    OPTIONS: ClassVar[tuple[str, ...]] = (
        *PromptFields.__struct_fields__,
        "add_generation_prompt",
        "continue_final_message",
    )
    ROUTE: ClassVar[set[str]] = EMBEDDINGS

    model: str | None = None
    input: str | Annotated[list[Any], Meta(extra_json_schema=INPUT_FORMS)] | None = None
    messages: Conversation | None = None
    dimensions: PositiveCount | None = None
    normalize: bool | None = None  # by default, as the checkpoint says
    encoding_format: Literal["float", "base64"] | None = None

    def items(self) -> list[Any]:
        """Each is a text, token ids or a conversation."""
        given = self.input
        if self.messages and not given:
            return [self.messages]
        if self.messages or not given:
            raise InvalidValue("Send either an input that is not empty, or messages.", "input")
        if isinstance(given, str) or isinstance(given[0], int | dict):
            return [given]
        if len(given) > MAX_INPUTS or not all(isinstance(item, str | list) for item in given):
            raise InvalidValue(
                f"input must be a text, token ids, messages, or a list of up to {MAX_INPUTS} such.",
                "input",
            )
        return given


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class EmbeddingUsage(Struct):
    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Embeddings(Struct, tag_field="object", tag="list"):
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


class EmbeddingWriter(Writer):
    def __init__(self, model: str, shape: VectorShape, as_base64: bool) -> None:
        self._model, self._shape, self._as_base64 = model, shape, as_base64

    async def whole(self, generations: list[Generation]) -> Embeddings:
        await join(generations)
        data, usages = [], [generation.usage for generation in generations]
        for index, vector in enumerate(map(self._shape.vector_of, generations)):
            values = (
                pybase64.b64encode_as_string(vector.data) if self._as_base64 else vector.tolist()
            )
            data.append(Embedding(index, values))
            await asyncio.sleep(0)  # thousands of them would hold up other requests
        tokens = sum(usage.prompt_tokens for usage in usages)
        details = PromptTokensDetails(
            sum(usage.cached_tokens for usage in usages),
            sum(usage.image_tokens for usage in usages),
        )
        return Embeddings(self._model, data, EmbeddingUsage(tokens, tokens, details))
