"""Chats with a model in the terminal. With --prompt or piped input, prints one answer."""

import argparse
import os
import select
import signal
import sys
from collections.abc import Generator
from contextlib import contextmanager

import msgspec

from ...engine.config import EngineConfig
from ...engine.logs import configure_logging
from ..errors import InvalidValue
from ..media.limits import MIB, mebibytes
from ..params.sampling import SamplingParams
from ..params.validation import convert
from ..sync_engine import Engine
from .conversation import Attachment, ChatEngine, Conversation
from .flags import add_engine_flags, add_log_level, engine_config
from .lifecycle import SIGNAL_STATUS_BASE
from .parser import Parser
from .repl import run_repl
from .sampling_flags import add_sampling_flags, sampling_fields
from .terminal import note

INPUT_WAIT_S = 3
MAX_INPUT_BYTES = 16 * MIB
SERVE_FLAGS = "--root-path", "--ssl-ca-certs", "--ssl-cert-reqs", "--ssl-certfile", "--ssl-keyfile"
CLOSED_PIPE_STATUS = SIGNAL_STATUS_BASE + signal.SIGPIPE


def run(words: list[str]) -> int:
    arguments = _parse(words)
    configure_logging(arguments.log_level)
    # Check all input first, since loading the model is slow.
    params = convert(sampling_fields(arguments), SamplingParams)
    attachments = [Attachment.read(name) for name in arguments.image]
    question = _one_shot_question(arguments.prompt)
    if question is not None and not question.strip() and not attachments:
        raise InvalidValue("There is nothing to ask. Give --prompt TEXT, or pipe a question in.")

    try:
        with _engine(arguments) as engine:
            conversation = Conversation(engine, params, arguments.system)
            if question is None:
                run_repl(conversation, attachments)
            else:
                for attachment in attachments:
                    conversation.attach(attachment)
                conversation.ask(question)
    except BrokenPipeError:  # as with `| head`
        # Python flushes standard output again at exit, which would raise a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE_STATUS
    return 0


def _only_for_serve(value: str) -> None:
    if value != "0":  # which asks for nothing
        raise argparse.ArgumentTypeError("only `vergence serve` takes it; for a server, use --url")


def _parse(words: list[str]) -> argparse.Namespace:
    parser = Parser(prog="vergence chat", description=__doc__, conflict_handler="resolve")
    chat, remote = parser.topic("chat"), parser.topic("a running server, in place of an engine")
    add_engine_flags(parser)
    add_log_level(parser)
    parser.set_defaults(log_level="WARNING")  # INFO lines would interleave with the answers
    add = chat.add_argument
    about = "An image or a PDF, or pages as in FILE#page=1-3. May be given many times"
    add("--image", "--file", action="append", default=[], metavar="FILE", help=about)
    add("--prompt", metavar="TEXT", help="Answer this, after any piped text, and exit")
    add("--system", metavar="TEXT", help="The system prompt")
    add_sampling_flags(parser, default_temperature="the checkpoint's")
    remote.add_argument("--url", metavar="URL", help="Such as http://127.0.0.1:8000")
    remote.add_argument("--api-key", metavar="KEY", help="Also VERGENCE_API_KEY")
    for name in SERVE_FLAGS:
        parser.add_argument(name, type=_only_for_serve, help=argparse.SUPPRESS)

    arguments = parser.parse_strictly(words)
    if (model := arguments.model_argument) and not os.path.isdir(model):  # noqa: PTH112
        if os.path.isfile(model):  # noqa: PTH113
            parser.error(f"{model} is a file, not a model; for an image, put --image before it")
        if arguments.url is None and " " in model:  # a served name may be any text
            parser.error(f"{model!r:.80} is no model; for a question, put --prompt before it")
    if arguments.url is None and arguments.api_key:
        parser.error("--api-key needs --url")
    engine_options = sorted((vars(arguments).keys() & EngineConfig.__struct_fields__) - {"model"})
    if arguments.url is not None and engine_options:
        parser.error(
            f"with --url, --{engine_options[0].replace('_', '-')} is for the server to set"
        )
    return arguments


def _one_shot_question(prompt: str | None) -> str | None:
    """Piped text followed by --prompt. None means an interactive chat."""
    if sys.stdin and sys.stdin.isatty():
        return prompt
    # A calling script may pass down a stdin that is never written to or closed.
    if not sys.stdin or (prompt and not select.select([sys.stdin], [], [], INPUT_WAIT_S)[0]):
        note(f"Going on without standard input, which gave nothing in {INPUT_WAIT_S} s.")
        return prompt or ""
    piped = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if len(piped) > MAX_INPUT_BYTES:
        raise InvalidValue(f"Standard input is longer than {mebibytes(MAX_INPUT_BYTES)}. Cut it.")
    try:
        return "\n\n".join(filter(None, [piped.decode().rstrip("\n"), prompt]))
    except UnicodeDecodeError:
        raise InvalidValue("Standard input is not UTF-8 text. Give images with --image.") from None


@contextmanager
def _engine(arguments: argparse.Namespace) -> Generator[ChatEngine]:
    config = engine_config(arguments)
    if arguments.url is not None:
        from .remote import RemoteEngine  # httpx2 is slow to import

        key = arguments.api_key or os.environ.get("VERGENCE_API_KEY")
        yield RemoteEngine(arguments.url, key, config.model if "model" in arguments else None)
        return
    engine = Engine(**msgspec.structs.asdict(config))
    note(f"Loading {config.model}")
    # A download thread cannot be stopped, so while the model loads Ctrl-C kills the process.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    with engine:
        signal.signal(signal.SIGINT, previous_handler)
        yield engine
