"""Serves a model over OpenAI's HTTP API."""

import asyncio
import os

import msgspec
import uvloop

from ...engine.config import EngineConfig
from ...engine.logs import configure_logging
from ..async_engine import AsyncEngine
from ..http.config import ServerConfig
from ..http.server import serve
from ..telemetry.log_handler import BackgroundLogHandler
from .flags import add_engine_flags, add_flags, add_log_level, engine_config, read_flags
from .foreign import notify
from .lifecycle import allow_many_connections, exit_if_loading
from .parser import Parser

STDERR = 2


def run(words: list[str]) -> int:
    server, config, log_level = read_command(words)
    configure_logging(log_level, log_handler := BackgroundLogHandler(STDERR))
    engine = AsyncEngine(**msgspec.structs.asdict(config))
    allow_many_connections()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        try:
            runner.run(serve(engine, server))
        finally:
            log_handler.flush()  # so that the cause of a failure is printed last
        exit_if_loading(engine, status=0)
    return 0


def read_command(words: list[str]) -> tuple[ServerConfig, EngineConfig, str]:
    """Parses the arguments after `serve`. Returns both configs and the log level."""
    as_lmdeploy = words[:1] == ["api_server"]
    arguments = make_parser().parse_strictly(words[1:] if as_lmdeploy else words)
    server, config = read_flags(arguments, ServerConfig), engine_config(arguments)
    if as_lmdeploy and "port" not in arguments:
        notify(f"The port is {server.port}. For LMDeploy's default, add --server-port 23333.")
    return _with_keys_from_environment(server), config, arguments.log_level


def make_parser() -> Parser:
    parser = Parser(prog="vergence serve", description=__doc__)
    add_flags(parser, ServerConfig)
    add_engine_flags(parser)
    add_log_level(parser)
    return parser


def _with_keys_from_environment(server: ServerConfig) -> ServerConfig:
    keys = [*server.api_key, *filter(None, [os.environ.get("VERGENCE_API_KEY")])]
    # Otherwise, switching from vLLM would silently leave the server without a key.
    if not keys and (key := os.environ.get("VLLM_API_KEY")):
        notify("Requiring the key in VLLM_API_KEY.")
        keys = [key]
    return msgspec.structs.replace(server, api_key=keys)
