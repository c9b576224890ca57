"""Runs an engine's child processes as threads, so that it starts without importing torch again.

The core, the worker and the media decoders run their real `main`, each on its own event loop, and
exchange the same ZeroMQ messages. Tests opt in through the `in_process` fixtures of conftest.py.
`run_command` and `thread_server` do the same for the `vergence` command.

A thread cannot be signalled or killed in mid-step, and a process has one torch.distributed rank.
So tests of faults, tensor parallelism and process behaviour need real processes. Also, a warning
in a child is an error here, as it is in any test.
"""

import asyncio
import contextvars
import importlib
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from unittest import mock

import httpx2
import torch
import uvloop
from PIL import Image

from vergence.engine.errors import StartupError
from vergence.engine.ipc.process import Child, ProcessFailed
from vergence.engine.ipc.transport import Channel, ChannelClosed, open_socket
from vergence.engine.logs import ACTIVITY_LOGGER
from vergence.frontend import cli
from vergence.frontend.media import main as decoder

from .serving import wait_for

# Not the grammar checker, which sets resource limits and a timer signal on its whole process.
THREADED_MODULES = {
    "vergence.engine.main",
    "vergence.workers.main",
    "vergence.frontend.media.main",
    "vergence.workers.hf.probe.main",
}
STOP_TIMEOUT_S = 60
PDFIUM_LOCK = threading.RLock()  # it is not thread-safe


@contextmanager
def children_as_threads():
    """Engines started in this block use threads. Close them before it ends."""
    start_process, simplefilter = Child.start, warnings.simplefilter

    async def start(module, name, incoming, **options):
        if module not in THREADED_MODULES:
            return await start_process(module, name, incoming, **options)
        if name.startswith("worker") and threading.current_thread()._children:
            raise StartupError("Tensor parallelism needs real processes, not the in-process rig.")
        return ThreadChild(module, name, incoming)

    def simplefilter_unless_in_child(*arguments, **options):
        if not isinstance(threading.current_thread(), ThreadChild):
            simplefilter(*arguments, **options)

    def open_one_document_at_a_time(job, open_document=decoder._open_document):
        with PDFIUM_LOCK, open_document(job) as document:
            yield document

    # Each `main` sets process-wide state, which is blocked or restored here. Torch's grad mode is
    # per thread, and each worker has its own pool of kernel threads, so those need nothing.
    torch_threads = torch.get_num_threads()
    with (
        mock.patch.object(Child, "start", start),
        mock.patch.object(decoder, "_open_document", contextmanager(open_one_document_at_a_time)),
        mock.patch("gc.freeze"),
        mock.patch("gc.set_threshold"),
        mock.patch("warnings.simplefilter", simplefilter_unless_in_child),
        mock.patch.object(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS),
    ):
        try:
            yield
        finally:
            torch.set_num_threads(torch_threads)


def run_command(*words):
    """Runs `vergence WORDS` in this process, and returns its exit status."""
    with _command_in_process(), mock.patch("signal.signal"):
        try:
            return cli.main([*map(str, words)])
        except SystemExit as stop:
            return stop.code


@contextmanager
def thread_server(*flags):
    """Runs `vergence serve FLAGS` on a thread. Yields a server that has only a `url`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert not command.done(), f"the server exited with status {command.result()}"
        with suppress(httpx2.ConnectError):
            return web.get("/health").status_code == 200

    with (
        _command_in_process() as signal_handlers,
        ThreadPoolExecutor(1) as pool,
        tempfile.TemporaryDirectory() as data_home,
        httpx2.Client(base_url=url, timeout=STOP_TIMEOUT_S, trust_env=False) as web,
    ):
        os.environ.update(VERGENCE_API_KEY="", VLLM_API_KEY="", XDG_DATA_HOME=data_home)
        command = pool.submit(cli.main, ["serve", *map(str, flags), "--port", str(port)])
        try:
            wait_for(is_ready)
            yield SimpleNamespace(url=url)
        finally:
            if not command.done():
                signal_handlers[signal.SIGTERM]()
    assert command.result() == 0


@contextmanager
def _command_in_process():
    """Shields this process from a command. Yields the command's signal handlers, by signal."""
    signal_handlers = {}

    def add_signal_handler(loop, number, callback):
        signal_handlers[number] = lambda: loop.call_soon_threadsafe(callback)

    loggers = [logging.getLogger(name) for name in ("vergence", ACTIVITY_LOGGER)]
    levels = [logger.level for logger in loggers]
    with (
        children_as_threads(),
        mock.patch.object(uvloop.Loop, "add_signal_handler", add_signal_handler),
        mock.patch.dict(os.environ),
        mock.patch("os._exit", sys.exit),
    ):
        try:
            yield signal_handlers
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


class ThreadChild(threading.Thread):
    """Has the public methods of `Child`, but runs `module.main(socket)` on a thread."""

    def __init__(self, module, name, incoming):
        super().__init__(name=name, daemon=True)
        main = importlib.import_module(module).main
        near_end, self._far_end = open_socket(), open_socket()
        near_end.bind(address := f"inproc://{id(self)}")
        self._far_end.connect(address)
        self._channel = Channel(near_end, incoming)
        self._parent_loop = asyncio.get_running_loop()
        self._loop = uvloop.new_event_loop()
        self._main = self._loop.create_task(main(self._far_end), context=contextvars.Context())
        self._children = []  # stopped with it, like the members of a process group
        self._failure = ProcessFailed(f"{name} was stopped")
        if isinstance(parent := threading.current_thread(), ThreadChild):
            parent._children.append(self)
        self.start()

    @property
    def alive(self):
        return not self._main.done()

    def send(self, message):
        with suppress(ChannelClosed):  # `receive` raises the cause
            self._channel.send(message)

    async def wait(self, timeout_s):
        return await self._channel.wait(timeout_s)

    async def receive(self, timeout_s):
        try:
            return await self._channel.receive(timeout_s)
        except TimeoutError:
            await self.stop()
            raise ProcessFailed(f"{self.name} made no progress for {timeout_s:g} s") from None
        except ChannelClosed:
            await self.stop()
            raise self._failure from None

    async def stop(self):
        with suppress(RuntimeError):  # its loop has closed already
            self._loop.call_soon_threadsafe(self._main.cancel)
        await asyncio.to_thread(self.join, STOP_TIMEOUT_S)
        assert not self.is_alive(), f"{self.name} is stuck, and a thread cannot be killed"
        self._channel.close()

    def run(self):
        with self._far_end, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._run_main())
        self._parent_loop.call_soon_threadsafe(self._channel.close)

    async def _run_main(self):
        try:
            await self._main
        except asyncio.CancelledError:
            pass
        except (StartupError, ProcessFailed) as error:
            self._failure = error
        except Exception as error:
            logging.getLogger("vergence").exception("%s failed", self.name)
            self._failure = ProcessFailed(f"{self.name} raised {type(error).__name__}: {error}")
        for child in self._children:
            await child.stop()
