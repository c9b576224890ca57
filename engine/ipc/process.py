"""A child process, as its parent sees it. `child.py` is the other side.

The two share a status socket: a socket pair whose far end is the child's standard input. Each
learns of the other's death when it closes. A child that fails first writes an exit report to it:
one byte of exit status, and then the error message.

A child's output goes to a pipe that the parent always drains, so a full stderr never blocks it.
"""

import asyncio
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Generic, Self

from ..errors import StartupError, VergenceError
from ..log_writer import STDERR, log_writer
from .transport import Channel, ChannelClosed, Incoming, open_socket

CONNECT_TIMEOUT_S = 60.0
EXIT_TIMEOUT_S = 10.0
OUTPUT_TIMEOUT_S = 0.5  # for a dead child's last lines to be written, before its death is reported
MAX_EXIT_REPORT_BYTES = 1 << 14
STARTUP_ERROR_STATUS, LOST_STATUS = os.EX_CONFIG, os.EX_UNAVAILABLE
MAX_SOCKET_FOLDER_LENGTH = 70  # a Unix socket's whole path must fit in about 100 bytes
SERVER_KEY_VARIABLE = "VERGENCE_LINK_KEY"  # the parent's CURVE public key, if on another host


class ProcessFailed(VergenceError):
    """A child died or missed a deadline. The message names it and the cause."""


class ProcessHung(ProcessFailed):
    """A child missed a deadline, and was killed."""


class ProcessLost(ProcessFailed):
    """A child was killed from outside, or its host is gone: no error of its own ended it."""


class Process:
    """Runs `module.main(socket)`, titled "vergence: NAME", with its socket connected to `address`.

    With `own_group` it leads a new process group: the terminal's Ctrl-C does not reach it, and
    killing it also kills the descendants that stay in that group. Those share its pipe for
    output, so what they wrote survives them all.
    """

    def __init__(
        self,
        module: str,
        name: str,
        address: str,
        on_exit: Callable[[], None],
        *,
        own_group: bool = True,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self._on_exit = on_exit
        self._own_group = own_group
        self._exit_report = b""
        self._relay: threading.Thread | None = None
        self._status_socket, far_end = socket.socketpair()
        output = self._relay_output() if own_group else None
        log_level = str(logging.getLogger("vergence").getEffectiveLevel())
        # -P: a file in the user's working folder must not shadow a module.
        # -u: what it prints must not be lost in a buffer when it crashes.
        command = [sys.executable, "-Pum", f"{__package__}.child", module, name, address, log_level]
        try:
            self._process = subprocess.Popen(
                command,
                stdin=far_end.fileno(),
                stdout=output,
                stderr=output,
                process_group=0 if own_group else None,
                env=environment and {**os.environ, **environment},
            )
        except BaseException:
            self._status_socket.close()
            raise
        finally:
            far_end.close()
            if output is not None:
                os.close(output)
        asyncio.get_running_loop().add_reader(self._status_socket.fileno(), self._read_status)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._status_socket.fileno() >= 0

    @property
    def exit_signal(self) -> int | None:
        """The signal that killed the child, if one did. Known after `stop`."""
        status = self._process.returncode or 0
        return -status if status < 0 else None

    async def stop(self) -> None:
        """Kills the child and reaps it. Safe to call again."""
        self._kill()
        self._close_status()
        await asyncio.to_thread(self._reap)

    def cause_of_death(self) -> VergenceError:
        """After `stop`: the StartupError that the child reported, or else a ProcessFailed."""
        if report := self._exit_report:
            kinds = {STARTUP_ERROR_STATUS: StartupError, LOST_STATUS: ProcessLost}
            return kinds.get(report[0], ProcessFailed)(report[1:].decode(errors="replace"))
        if self.exit_signal == signal.SIGKILL:
            return ProcessLost(f"{self.name} was killed (SIGKILL), perhaps for lack of memory")
        if self.exit_signal:
            kind = ProcessLost if self.exit_signal == signal.SIGTERM else ProcessFailed
            return kind(f"{self.name} died: {signal.strsignal(self.exit_signal)}")
        return ProcessFailed(f"{self.name} exited with status {self._process.returncode or 0}")

    def _relay_output(self) -> int:
        """Returns the child's end of the pipe. A thread reads it: a script may block its loop."""
        source, sink = os.pipe()
        self._relay = threading.Thread(
            target=log_writer(STDERR).relay, args=[source], name=f"log of {self.name}", daemon=True
        )
        self._relay.start()
        return sink

    def _kill(self) -> None:
        if self._process.returncode is None:  # not reaped, so its pid has not been reused
            with suppress(ProcessLookupError, PermissionError):
                (os.killpg if self._own_group else os.kill)(self.pid, signal.SIGKILL)

    def _reap(self) -> None:
        # Only a process stuck in the kernel outlasts SIGKILL, and waiting would not help.
        with suppress(subprocess.TimeoutExpired, ChildProcessError):
            self._process.wait(EXIT_TIMEOUT_S)
            # As PID 1 in a container, we inherit the group's orphans and must reap them too.
            while self._own_group and os.getpid() == 1:
                os.waitpid(-self.pid, 0)
        if self._relay:
            self._relay.join(OUTPUT_TIMEOUT_S)

    def _read_status(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data = self._status_socket.recv(MAX_EXIT_REPORT_BYTES)
        self._exit_report = (self._exit_report + data)[:MAX_EXIT_REPORT_BYTES]
        if not data:
            self._close_status()

    def _close_status(self) -> None:
        if self.alive:
            asyncio.get_running_loop().remove_reader(self._status_socket.fileno())
            self._status_socket.close()
            self._on_exit()


class Child(Process, Generic[Incoming]):
    """A process on this host, with the channel to it."""

    @classmethod
    async def start(cls, module: str, name: str, incoming: Any, *, own_group: bool = True) -> Self:
        root = tempfile.gettempdir()
        folder = tempfile.mkdtemp(
            prefix="vergence-", dir=root if len(root) <= MAX_SOCKET_FOLDER_LENGTH else "/tmp"
        )
        try:
            child = cls(module, name, incoming, f"ipc://{folder}/link", own_group)
            try:
                await child.receive(CONNECT_TIMEOUT_S)  # it sends None once it has connected
            except BaseException:
                await child.stop()
                raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # the connection outlives its path
        return child

    def __init__(
        self, module: str, name: str, incoming: Any, address: str, own_group: bool
    ) -> None:
        zmq_socket = open_socket()
        self._channel = Channel[Incoming](zmq_socket, incoming | None)
        try:
            zmq_socket.bind(address)
            super().__init__(module, name, address, self._channel.close, own_group=own_group)
        except BaseException:
            self._channel.close()
            raise

    def send(self, message: object) -> None:
        """Never blocks or fails: if the queue is full, the child is killed and `receive` raises."""
        try:
            self._channel.send(message)
        except ChannelClosed:
            self._kill()

    async def wait(self, timeout_s: float) -> bool:
        """Waits for a message or the child's death; False if neither came."""
        return await self._channel.wait(timeout_s)

    async def receive(self, timeout_s: float | None) -> Incoming:
        """The next message. On a timeout or a death, stops the child and raises the cause."""
        try:
            return await self._channel.receive(timeout_s)
        except TimeoutError:
            await self.stop()
            raise ProcessHung(f"{self.name} made no progress for {timeout_s:g} s") from None
        except ChannelClosed:
            await self.stop()
            raise self.cause_of_death() from None
