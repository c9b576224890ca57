"""Typed messages over a ZeroMQ socket, with arrays as zero-copy frames."""

import asyncio
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
import zmq

# Admission control keeps queues far shorter: one this long means that the peer stopped reading.
MAX_QUEUED_MESSAGES = 1 << 16

Incoming = TypeVar("Incoming")


class ChannelClosed(Exception):
    """The peer is gone, or has stopped reading."""


def open_socket() -> zmq.Socket:
    socket = zmq.Context.instance().socket(zmq.PAIR)
    socket.hwm = MAX_QUEUED_MESSAGES
    socket.linger = 0
    return socket


class Channel(Generic[Incoming]):
    """One end of a connection. Sending never blocks; one task at a time may receive."""

    def __init__(self, socket: zmq.Socket, incoming: Any) -> None:
        self._socket = socket
        self._frames: list[Any] = []  # of the message being encoded or decoded
        self._encoder = msgspec.msgpack.Encoder(enc_hook=self._array_to_frame)
        self._decoder = msgspec.msgpack.Decoder(incoming, dec_hook=self._frame_to_array)
        self._wake = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(socket.fileno(), self._wake_if_readable)

    def send(self, message: object) -> None:
        try:
            self._frames.append(self._encoder.encode(message))
            self._socket.send_multipart(self._frames, zmq.DONTWAIT, copy=False)
        except zmq.ZMQError as error:
            raise ChannelClosed from error
        finally:
            self._frames = []
        self._wake_if_readable()  # ZeroMQ's fd is edge-triggered, and a send can consume the edge

    async def wait(self, timeout_s: float | None) -> bool:
        """Waits until a message is queued or the channel is closed; False on a timeout."""
        deadline = None if timeout_s is None else self._loop.time() + timeout_s
        # The queue is checked before the clock, so a busy event loop here causes no timeout.
        while not (self.readable or self._socket.closed):
            if deadline is not None and self._loop.time() >= deadline:
                return False
            self._wake.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._wake.wait()
        return True

    async def receive(self, timeout_s: float | None) -> Incoming:
        if not await self.wait(timeout_s):
            raise TimeoutError
        if self._socket.closed:
            raise ChannelClosed
        self._frames = self._socket.recv_multipart(copy=False)
        try:
            return self._decoder.decode(self._frames[-1].buffer)
        finally:
            self._frames = []

    @property
    def readable(self) -> bool:
        return not self._socket.closed and bool(self._socket.get(zmq.EVENTS) & zmq.POLLIN)  # pyright: ignore[reportOperatorIssue]

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self._wake.set()

    def _wake_if_readable(self) -> None:
        if self.readable:
            self._wake.set()

    def _array_to_frame(self, array: object) -> tuple[int, tuple[int, ...]]:
        if not isinstance(array, np.ndarray) or array.dtype != np.uint8:
            raise NotImplementedError(f"Cannot send {type(array)}; arrays must be uint8")
        self._frames.append(np.ascontiguousarray(array))
        return len(self._frames) - 1, array.shape

    def _frame_to_array(self, _: type, reference: tuple[int, list[int]]) -> np.ndarray:
        index, shape = reference
        return np.frombuffer(self._frames[index].buffer, np.uint8).reshape(shape)
