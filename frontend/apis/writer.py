"""What a dialect must do to answer a request."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any, ClassVar

from msgspec import Struct

from ..errors import RequestError
from ..requests.generation import Generation

NamedEvent = dict[str, Any]  # a server-sent event that is named after its "type"
Event = Struct | NamedEvent


class Writer(ABC):
    """For one request."""

    @abstractmethod
    async def whole(self, generations: list[Generation]) -> Struct: ...


class StreamWriter(Writer):
    END_OF_STREAM: ClassVar[bytes | None] = None  # the data of a last event
    streams: bool  # whether the request asks for that

    @abstractmethod
    def chunks(self, generations: list[Generation]) -> AsyncIterator[Event]: ...

    @abstractmethod
    def failure(self, error: RequestError) -> list[Event]:
        """The events that end a stream which cannot go on."""
