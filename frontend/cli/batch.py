"""Answers an OpenAI batch file offline, or --prompt for every image, video and page in files and
folders; with --convert embed, it embeds them. Run it again to resume."""

import argparse
import asyncio
import logging
import signal
import sqlite3
import sys
import time
from pathlib import Path
from typing import NoReturn

import msgspec
import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from ...engine.logs import configure_logging
from ..apis.api import Api
from ..async_engine import AsyncEngine
from ..batches.batch_run import Batch
from ..batches.corpus import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from ..batches.corpus_requests import Question
from ..batches.errors import BatchError
from ..batches.fingerprint import fingerprint
from ..batches.offline import BatchFile, FilesAndFolders, Source
from ..http.config import ServerConfig
from ..http.server import first_of
from ..params.validation import check_text
from .flags import add_engine_flags, add_flags, add_log_level, engine_config, read_flags
from .lifecycle import SIGNAL_STATUS_BASE, exit_if_loading
from .parser import Parser
from .sampling_flags import add_sampling_flags, sampling_fields

SOME_FAILED_STATUS = 3
BAR_EVERY_S, LOG_EVERY_S = 0.2, 30.0

logger = logging.getLogger("vergence")


def run(words: list[str]) -> int:
    parser = _parser()
    arguments = parser.parse_strictly(words)
    configure_logging(arguments.log_level)
    config = engine_config(arguments)
    if arguments.prompt is not None and config.lora_modules and not arguments.adapter:
        parser.error(f"say which to ask with --adapter: {', '.join(config.adapter_paths)}")
    source = _source(parser, arguments, embeds=config.convert == "embed")
    engine = AsyncEngine(**msgspec.structs.asdict(config))
    command = _Command(engine, read_flags(arguments, ServerConfig).served_model_name, source)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        try:
            status = runner.run(command.run())
        except (OSError, sqlite3.Error) as error:
            raise BatchError(f"{error}. Put that right, then run it again to resume.") from None
        exit_if_loading(engine, status)
    return status


def _parser() -> Parser:
    parser = Parser(prog="vergence batch", description=__doc__, conflict_handler="resolve")
    about = "IN.jsonl, with a request on each line; or with --prompt, files and folders"
    parser.add_argument("paths", nargs="+", metavar="PATH", help=about)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT.jsonl", help="One result for each"
    )
    parser.add_argument("--retry-failed", action="store_true", help="Run failed lines again")
    add = parser.topic("files and folders").add_argument
    add("--prompt", metavar="TEXT", help="Ask this of each image, video and page")
    add("--system", metavar="TEXT", help="The system prompt")
    add("--adapter", metavar="NAME", help="Which of --lora-modules to ask")
    add("--text-dir", type=Path, metavar="DIR", help="Also write a text file for each input")
    add_engine_flags(parser, positional_model=False)
    add_sampling_flags(parser, default_temperature="0")
    add_log_level(parser)
    add_flags(parser, ServerConfig, "server (accepted; only --served-model-name has an effect)")
    return parser


def _source(parser: Parser, arguments: argparse.Namespace, embeds: bool) -> Source:
    fields, first = sampling_fields(arguments), Path(arguments.paths[0])
    is_batch_file = first.suffix.lower() == ".jsonl"
    if arguments.prompt is not None or (embeds and not is_batch_file):
        if is_batch_file:
            parser.error(f"{first} is a batch file, whose lines hold their own --prompt")
        if embeds and (fields or arguments.text_dir):
            parser.error("sampling flags and --text-dir do not go with --convert embed")
        prompt = check_text(arguments.prompt or "", "--prompt")
        system = check_text(arguments.system or "", "--system")
        fields = {} if embeds else {"temperature": 0.0} | fields
        fields |= {"model": arguments.adapter} if arguments.adapter else {}
        question = Question(prompt, system, fields, embeds)
        return FilesAndFolders(
            arguments.output, arguments.retry_failed, arguments.paths, question, arguments.text_dir
        )
    is_media = first.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES
    if len(arguments.paths) > 1 or is_media or first.is_dir():
        parser.error("give one batch file, or --prompt TEXT to ask of files and folders")
    if fields.keys() - {"seed"} or arguments.system or arguments.text_dir or arguments.adapter:
        parser.error(
            "sampling flags, --adapter, --system and --text-dir need --prompt and media files"
        )
    if fields:
        logger.warning("Ignoring --seed: each line of a batch file may have its own.")
    return BatchFile(arguments.output, arguments.retry_failed, first)


class _Command:
    def __init__(self, engine: AsyncEngine, names: list[str], source: Source) -> None:
        self._engine = engine
        self._names = names
        self._source = source
        self._status = 0

    async def run(self) -> int:
        signals = asyncio.Queue[int](maxsize=1)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda number=number: signals.full() or signals.put_nowait(number)
            )

        async def interruption() -> None:
            self._status = SIGNAL_STATUS_BASE + await signals.get()

        await first_of(self._work(), interruption())
        return self._status

    async def _work(self) -> None:
        """The files come first, so that a mistake in them shows before the model is loaded."""
        async with self._source.open() as batch, self._engine as engine:
            checkpoint = await asyncio.to_thread(fingerprint, engine.checkpoint, engine.config)
            api = Api(engine, self._names)
            answerer = await self._source.answerer(engine, api, checkpoint)
            began, earlier = time.monotonic(), batch.tally.settled
            try:
                await first_of(batch.run(answerer), _show_progress(batch), _failure_of(engine))
            finally:
                self._summarize(batch, earlier, time.monotonic() - began)
            self._status = SOME_FAILED_STATUS if batch.tally.failed else 0

    def _summarize(self, batch: Batch, earlier: int, elapsed_s: float) -> None:
        tally = batch.tally
        lines = [
            f"{self._source.output}: {tally.completed} answered and {tally.failed} failed, of "
            f"{tally.total}. This run did {tally.settled - earlier} in {elapsed_s:.1f} s."
        ]
        if batch.cut_short:
            lines.append(f"{batch.cut_short} reached the token limit or ended in a loop.")
        if failure := batch.first_failure:
            lines += [f"The first failure: {failure.message}", "--retry-failed runs them again."]
        if self._status > SIGNAL_STATUS_BASE:
            lines.append("Run the same command again to resume.")
        print(*lines, sep="\n", file=sys.stderr)


async def _failure_of(engine: AsyncEngine) -> NoReturn:
    raise await engine.failure()


async def _show_progress(batch: Batch) -> NoReturn:
    """A bar on a terminal, and elsewhere a line now and then."""
    tally, console = batch.tally, Console(stderr=True)
    while not console.is_terminal:
        logger.info("%d of %d lines are done; %d failed", tally.settled, tally.total, tally.failed)
        await asyncio.sleep(LOG_EVERY_S)
    failed = TextColumn("{task.fields[failed]} failed")
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), failed)
    with Progress(*columns, console=console, transient=True) as progress:
        bar = progress.add_task("", total=tally.total, completed=tally.settled, failed=tally.failed)
        while True:
            progress.update(bar, completed=tally.settled, failed=tally.failed)
            await asyncio.sleep(BAR_EVERY_S)
