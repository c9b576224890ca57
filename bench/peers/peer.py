"""The two ways to time another engine: through a driver, and over HTTP."""

import secrets
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from ...engine.errors import VergenceError
from ..client import Client, Json, time_requests
from ..server import HOST, free_port
from .child import Child
from .drivers.protocol import Timing

POLL_INTERVAL_S = 0.25


class Peer(ABC):
    """Any failure, or a wait of over `timeout_s`, is a VergenceError."""

    def __init__(self, name: str, memory_bytes: float, timeout_s: float) -> None:
        self.name = name
        self.memory_bytes = memory_bytes  # a generous estimate
        self.only_images = False  # for one that differs from another peer only in its encoder
        self._timeout_s = timeout_s
        self._held = ExitStack()

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def time(self, bodies: list[Json]) -> Timing | None:
        """Runs the requests at once. None if the baseline's time stands for this peer's."""

    def stop(self) -> None:
        self._held.close()


class DrivenPeer(Peer):
    """A library, which a driver times in its own process. See drivers/protocol.py."""

    def __init__(
        self,
        name: str,
        memory_bytes: float,
        timeout_s: float,
        command: Sequence[str | Path],
        env: Mapping[str, str],
        settings: Json,
    ) -> None:
        super().__init__(name, memory_bytes, timeout_s)
        self._command, self._env, self._settings = command, env, settings

    def start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._held.enter_context(self._socket)
        self._socket.settimeout(self._timeout_s)
        with theirs:
            descriptor = theirs.fileno()
            self._child = Child([*self._command, str(descriptor)], self._env, [descriptor])
        self._held.callback(self._child.stop)
        self._replies = self._held.enter_context(self._socket.makefile("rb"))
        self._ask(self._settings)

    def time(self, bodies: list[Json]) -> Timing | None:
        return msgspec.json.decode(self._ask(bodies), type=Timing | None)

    def _ask(self, request: Any) -> bytes:
        try:
            with suppress(ConnectionError):
                self._socket.sendall(msgspec.json.encode(request) + b"\n")
                if (reply := self._replies.readline()).endswith(b"\n"):
                    return reply
        except TimeoutError:
            raise VergenceError(f"It gave no answer in {self._timeout_s:g} s.") from None
        raise self._child.failure()


class ServedPeer(Peer):
    """A server with OpenAI's API that is running already."""

    def __init__(self, name: str, timeout_s: float, base_url: str, settings: str) -> None:
        super().__init__(name, 0, timeout_s)
        self._base_url, self._settings = base_url, settings

    def start(self) -> None:
        async def first_model() -> str | None:
            async with Client(self._base_url, self._timeout_s) as client:
                return next((each.get("id") for each in await client.models()), None)

        self._model = uvloop.run(first_model())

    def time(self, bodies: list[Json]) -> Timing:
        fields = {"model": self._model, "cache_salt": secrets.token_hex(8)}
        seconds, replies = time_requests(
            self._base_url, [body | fields for body in bodies], self._timeout_s
        )
        return Timing(
            seconds,
            sum(reply.usage.prompt_tokens or 0 for reply in replies),
            sum(reply.usage.completion_tokens or 0 for reply in replies),
            self._settings,
        )


class LaunchedPeer(ServedPeer):
    """A server that the harness starts on a loopback port, by adding --host and --port."""

    def __init__(
        self,
        name: str,
        memory_bytes: float,
        timeout_s: float,
        command: Sequence[str | Path],
        env: Mapping[str, str],
        settings: str,
    ) -> None:
        super().__init__(name, timeout_s, "", settings)
        self.memory_bytes, self._command, self._env = memory_bytes, command, env

    def start(self) -> None:
        port, deadline = free_port(), time.monotonic() + self._timeout_s
        self._base_url = f"http://{HOST}:{port}/v1"
        self._child = Child([*self._command, "--host", HOST, "--port", str(port)], self._env)
        self._held.callback(self._child.stop)
        while time.monotonic() < deadline:
            with suppress(VergenceError):
                return super().start()
            if self._child.wait(POLL_INTERVAL_S) is not None:
                raise self._child.failure()
        raise VergenceError(f"It was not ready in {self._timeout_s:g} s.")
