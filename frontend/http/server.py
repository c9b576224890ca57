"""The server's life cycle: listen, load, serve, drain."""

import asyncio
import errno
import logging
import signal
import socket
from collections.abc import Awaitable, Generator
from contextlib import contextmanager
from typing import Any, cast

import uvicorn
from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...engine.errors import StartupError
from ...engine.ipc.heap import freeze_gc_heap
from ...engine.logs import show_activity
from ..apis.api import Api
from ..async_engine import AsyncEngine
from ..batches.jobs import Jobs
from .app import create_app
from .batch_routes import BatchRoutes
from .config import ServerConfig
from .connection import Connections
from .file_routes import FileRoutes
from .tls import tls_context

BACKLOG = 2048
FLUSH_TIMEOUT_S = 2  # for the last errors to reach their clients
# Longer than clients and load balancers keep a connection, so that they are the ones to close it.
IDLE_CONNECTION_S = 70
STALLED_READER_S = 300  # else a response that is never read would stay buffered for ever
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # which every scraper reads

logger = logging.getLogger("vergence")


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # `serve` handles signals, since the port must stay open while requests drain


async def serve(engine: AsyncEngine, config: ServerConfig) -> None:
    """Runs until SIGTERM or SIGINT. Raises if the engine cannot start or gives up."""
    tls = tls_context(config)
    listener = _listen(config.host, config.port)  # so that a port in use fails at once
    jobs = Jobs(engine, Api(engine, config.served_model_name), config.data_dir)
    engine.locate_file = jobs.locate_file
    routes = [*FileRoutes(jobs).routes, *BatchRoutes(jobs).routes, _metrics_route(engine, config)]
    show_activity()
    http = _Uvicorn(
        uvicorn.Config(
            create_app(engine, config, routes),
            http=cast(type[asyncio.Protocol], Connections(engine.monitor)),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            ssl_context_factory=tls and (lambda *_: tls),
            backlog=BACKLOG,
            timeout_keep_alive=IDLE_CONNECTION_S,
            timeout_graceful_shutdown=FLUSH_TIMEOUT_S,
        )
    )
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def run() -> None:
        await engine.start()
        await jobs.start()
        freeze_gc_heap()
        _announce(listener, "https" if tls else "http")
        raise await engine.failure()

    await jobs.open()
    serving = asyncio.create_task(http.serve([listener]))
    try:
        await first_of(run(), stop.wait())
        await jobs.stop()  # the drain is for clients that are waiting
        if engine.open_requests:
            logger.info("Waiting for %d request(s); signal again to stop now", engine.open_requests)
            stop.clear()
            await first_of(engine.drain(config.drain_timeout), stop.wait())
    finally:
        await jobs.stop()
        await engine.close()
        http.should_exit = True
        await serving
        await jobs.close()


async def first_of(*awaitables: Awaitable[Any]) -> None:
    """Runs them until one ends, and raises what that one raised."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()


def _metrics_route(engine: AsyncEngine, config: ServerConfig) -> Route:
    metrics = engine.monitor.metrics
    metrics.model_name = next(iter(config.served_model_name), metrics.model_name)

    async def scrape(_: Request) -> Response:
        """Prometheus metrics, also while loading and restarting."""
        return Response(generate_latest(metrics.registry), media_type=METRICS_TYPE)

    return Route("/metrics", scrape)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()  # so :: takes IPv4 too
        listener = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} is already in use. Stop what holds it, or pass another --port."
        else:
            message = f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port."
        raise StartupError(message) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # on Linux, and connections inherit it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_S * 1000)
    return listener


def _announce(listener: socket.socket, scheme: str) -> None:
    host, port = listener.getsockname()[:2]
    local = host in ("127.0.0.1", "::1")
    logger.info("The playground is at /, the OpenAI API at /v1, and metrics at /metrics")
    logger.info(
        "Ready at %s://%s:%d%s",
        scheme,
        f"[{host}]" if ":" in host else host,
        port,
        " (for this machine only; --host 0.0.0.0 accepts others)" if local else "",
    )
