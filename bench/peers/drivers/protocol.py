"""How a driver talks to the harness: lines of JSON on a socket, a reply for each request.

The first request holds the engine's settings, and each later one a batch of chat bodies.
"""

import base64
import io
import json
import socket
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from PIL import Image

Json = dict[str, Any]


@dataclass(frozen=True)
class Timing:
    seconds: float  # from the image files' bytes to the last token
    prompt_tokens: int
    output_tokens: int
    settings: str  # for the report


@dataclass(frozen=True)
class Batch:
    """Requests of one turn each, which differ only in their content."""

    contents: list[list[Json]]  # as chat templates take them
    files: list[list[bytes]]
    max_tokens: int
    processor_kwargs: Json

    @classmethod
    def of(cls, bodies: list[Json]) -> "Batch":
        turns = [body["messages"][0]["content"] for body in bodies]
        urls = [
            [part["image_url"]["url"] for part in each if "image_url" in part] for each in turns
        ]
        return cls(
            [[part if "text" in part else {"type": "image"} for part in turn] for turn in turns],
            [[base64.b64decode(url.partition(",")[2]) for url in each] for each in urls],
            bodies[0]["max_tokens"],
            bodies[0].get("mm_processor_kwargs", {}),
        )

    def images(self) -> list[list[Image.Image]]:
        return [[Image.open(io.BytesIO(file)) for file in each] for each in self.files]


class Engine(Protocol):
    def run(self, batch: Batch) -> Timing | None:
        """None if the baseline's time stands for this engine's, as the two would do the same."""


def serve(load: Callable[..., Engine]) -> None:
    """Returns when the harness closes the socket, whose descriptor is the first argument."""
    with socket.socket(fileno=int(sys.argv[1])) as connection, connection.makefile("rb") as lines:
        engine = load(**json.loads(next(lines)))
        connection.sendall(b"null\n")
        for line in lines:
            timing = engine.run(Batch.of(json.loads(line)))
            connection.sendall(json.dumps(timing and asdict(timing)).encode() + b"\n")
