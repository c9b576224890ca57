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
from .conversation import Conversation, Picture
from .flags import add_engine_flags, add_log_level, engine_config
from .lifecycle import SIGNAL_STATUS_BASE
from .parser import Parser
from .remote import RemoteEngine
from .repl import converse
from .terminal import note

SAMPLING_FLAGS = {
    "temperature": (float, "0 to 2, where 0 is greedy (default: the checkpoint's)"),
    "max_tokens": (int, "The longest answer (default: what the context leaves)"),
    "seed": (int, "Fixes the draws"),
}
INPUT_WAIT_S = 3
MAX_INPUT_BYTES = 16 * MIB
CLOSED_PIPE_STATUS = SIGNAL_STATUS_BASE + signal.SIGPIPE


def run(words: list[str]) -> int:
    arguments = _parse(words)
    configure_logging(arguments.log_level)
    # All that the user gave is checked before the model is loaded.
    params = convert({name: getattr(arguments, name) for name in SAMPLING_FLAGS}, SamplingParams)
    pictures = [Picture.read(name) for name in arguments.image]
    question = _only_question(arguments.prompt)
    if question is not None and not question.strip() and not pictures:
        raise InvalidValue("There is nothing to ask. Give --prompt TEXT, or pipe a question in.")

    try:
        with _engine(arguments) as engine:
            conversation = Conversation(engine, params, arguments.system)
            if question is None:
                converse(conversation, pictures)
            else:
                for picture in pictures:
                    conversation.attach(picture)
                conversation.ask(question)
    except BrokenPipeError:  # as with `| head`; Python would try to flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE_STATUS
    return 0


def _parse(words: list[str]) -> argparse.Namespace:
    # The --seed below replaces the one that the engine flags accept and ignore.
    parser = Parser(prog="vergence chat", description=__doc__, conflict_handler="resolve")
    chat, remote = parser.topic("chat"), parser.topic("a running server, in place of an engine")
    add_engine_flags(parser)
    add_log_level(parser)
    parser.set_defaults(log_level="WARNING")  # the engine's reports would cut into the answers
    add = chat.add_argument
    add("--image", action="append", default=[], metavar="FILE", help="May be given many times")
    add("--prompt", metavar="TEXT", help="Answer this, after any piped text, and exit")
    add("--system", metavar="TEXT", help="The system prompt")
    for name, (kind, about) in SAMPLING_FLAGS.items():
        add("--" + name.replace("_", "-"), type=kind, metavar="N", help=about)
    remote.add_argument("--url", metavar="URL", help="Such as http://127.0.0.1:8000")
    remote.add_argument("--api-key", metavar="KEY", help="Also VERGENCE_API_KEY")

    arguments = parser.parse_strictly(words)
    if (model := arguments.model_argument) and not os.path.isdir(model):  # noqa: PTH112
        if os.path.isfile(model):  # noqa: PTH113
            parser.error(f"{model} is a file, not a model; for an image, put --image before it")
        if arguments.url is None and " " in model:  # a served name may be any text
            parser.error(f"{model!r:.80} is no model; for a question, put --prompt before it")
    if arguments.url is None and arguments.api_key:
        parser.error("--api-key needs --url")
    unusable = sorted((vars(arguments).keys() & EngineConfig.__struct_fields__) - {"model"})
    if arguments.url is not None and unusable:
        parser.error(f"with --url, --{unusable[0].replace('_', '-')} is for the server to set")
    return arguments


def _only_question(prompt: str | None) -> str | None:
    """Piped text and then the prompt; None if there is to be a chat."""
    if sys.stdin and sys.stdin.isatty():
        return prompt
    # A script may hand on an input that nobody writes to or closes.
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
def _engine(arguments: argparse.Namespace) -> Generator[Engine | RemoteEngine]:
    config = engine_config(arguments)
    if arguments.url is not None:
        key = arguments.api_key or os.environ.get("VERGENCE_API_KEY")
        yield RemoteEngine(arguments.url, key, config.model if "model" in arguments else None)
        return
    engine = Engine(**msgspec.structs.asdict(config))
    note(f"Loading {config.model}")
    # A download's thread cannot be stopped, so until it is loaded Ctrl-C ends the process outright.
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)
    with engine:
        signal.signal(signal.SIGINT, usual)
        yield engine
