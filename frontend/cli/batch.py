"""Answers an OpenAI batch file offline. Run it again to resume."""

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
from ..apis.openai.api import OpenAIApi
from ..async_engine import AsyncEngine
from ..batches.batch_run import Batch
from ..batches.errors import BatchError
from ..batches.fingerprint import fingerprint
from ..batches.local import LocalAnswerer
from ..http.config import ServerConfig
from ..http.server import first_of
from .flags import add_engine_flags, add_flags, add_log_level, engine_config, read_flags
from .lifecycle import SIGNAL_STATUS_BASE, exit_if_loading
from .parser import Parser

SOME_FAILED_STATUS = 3
BAR_EVERY_S, LOG_EVERY_S = 0.2, 30.0

logger = logging.getLogger("vergence")


def run(words: list[str]) -> int:
    parser = Parser(prog="vergence batch", description=__doc__)
    parser.add_argument("input", type=Path, metavar="IN.jsonl", help="One request on each line")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT.jsonl", help="One result for each"
    )
    parser.add_argument("--retry-failed", action="store_true", help="Run failed lines again")
    add_engine_flags(parser, positional_model=False)
    add_log_level(parser)
    add_flags(parser, ServerConfig, "server (accepted; only --served-model-name has an effect)")
    arguments = parser.parse_strictly(words)
    configure_logging(arguments.log_level)

    engine = AsyncEngine(**msgspec.structs.asdict(engine_config(arguments)))
    names = read_flags(arguments, ServerConfig).served_model_name
    command = _Command(engine, names, arguments.input, arguments.output, arguments.retry_failed)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        try:
            status = runner.run(command.run())
        except (OSError, sqlite3.Error) as error:
            raise BatchError(f"{error}. Put that right, then run it again to resume.") from None
        exit_if_loading(engine, status)
    return status


class _Command:
    def __init__(
        self, engine: AsyncEngine, names: list[str], source: Path, output: Path, retry_failed: bool
    ) -> None:
        self._engine = engine
        self._names = names
        self._source = source
        self._output = output
        self._retry_failed = retry_failed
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
        opening = Batch.open(self._source, self._output, retry_failed=self._retry_failed)
        async with opening as batch, self._engine as engine:
            checkpoint = await asyncio.to_thread(fingerprint, engine.checkpoint, engine.config)
            api = OpenAIApi(engine, self._names)
            answerer = LocalAnswerer(engine, api, checkpoint, self._source.parent)
            began, earlier = time.monotonic(), batch.tally.settled
            try:
                await first_of(batch.run(answerer), _show_progress(batch), _failure_of(engine))
            finally:
                self._summarize(batch, earlier, time.monotonic() - began)
            self._status = SOME_FAILED_STATUS if batch.tally.failed else 0

    def _summarize(self, batch: Batch, earlier: int, elapsed_s: float) -> None:
        tally = batch.tally
        lines = [
            f"{self._output}: {tally.completed} answered and {tally.failed} failed, of "
            f"{tally.total}. This run did {tally.settled - earlier} in {elapsed_s:.1f} s."
        ]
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
