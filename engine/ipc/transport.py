"""Typed messages over a ZeroMQ socket. Arrays are zero-copy frames, and Shared values go once."""

import asyncio
from collections import deque
from contextlib import suppress
from itertools import count
from types import GenericAlias
from typing import Any, Generic, TypeVar, get_args
from weakref import WeakKeyDictionary, finalize

import msgspec
import numpy as np
import zmq

from ..protocol import Shared

# Admission control keeps queues far shorter: one this long means that the peer stopped reading.
MAX_QUEUED_MESSAGES = 1 << 16

# What `Channel.send(None)` would send, for a child that has no event loop yet.
HELLO = msgspec.msgpack.encode((None, []))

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
        # Each message also lists the keys of the Shared values that its sender has dropped.
        self._encoder = msgspec.msgpack.Encoder(enc_hook=self._to_reference)
        envelope: Any = GenericAlias(tuple, (incoming, list[int]))
        self._decoder = msgspec.msgpack.Decoder(envelope, dec_hook=self._from_reference)
        self._keys = count()
        self._sent: WeakKeyDictionary[Shared[Any], int] = WeakKeyDictionary()
        self._dropped: deque[int] = deque()  # the garbage collector appends, from any thread
        self._received: dict[int, Shared[Any]] = {}
        self._wake = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(socket.fileno(), self._wake_if_readable)

    def send(self, message: object) -> None:
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        try:
            self._frames.append(self._encoder.encode((message, dropped)))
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
            message, dropped = self._decoder.decode(self._frames[-1].buffer)
        finally:
            self._frames = []
        for key in dropped:
            self._received.pop(key, None)  # it never arrived if its message could not be encoded
        return message

    @property
    def readable(self) -> bool:
        return self._has(zmq.POLLIN)

    @property
    def connected(self) -> bool:
        """For the end that listens, which has no queue once its peer has gone."""
        return self._has(zmq.POLLIN | zmq.POLLOUT)

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self._wake.set()

    def _has(self, events: int) -> bool:
        return not self._socket.closed and bool(self._socket.get(zmq.EVENTS) & events)  # pyright: ignore[reportOperatorIssue]

    def _wake_if_readable(self) -> None:
        if self.readable:
            self._wake.set()

    def _to_reference(self, value: object) -> tuple[Any, ...]:
        if isinstance(value, np.ndarray):
            self._frames.append(np.ascontiguousarray(value))
            return len(self._frames) - 1, value.shape, value.dtype.str
        if not isinstance(value, Shared):
            raise NotImplementedError(f"Cannot send {type(value)}")
        if value in self._sent:
            return (self._sent[value],)
        key = self._sent[value] = next(self._keys)
        finalize(value, self._dropped.append, key)
        return key, value.value

    def _from_reference(self, kind: Any, reference: list[Any]) -> np.ndarray | Shared[Any]:
        if kind is np.ndarray:
            index, shape, dtype = reference
            return np.frombuffer(self._frames[index].buffer, dtype).reshape(shape)
        key, *first_time = reference
        if first_time:
            value = msgspec.convert(*first_time, *get_args(kind), dec_hook=self._from_reference)
            self._received[key] = Shared(value)
        return self._received[key]
