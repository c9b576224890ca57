"""Works through a batch file, from wherever an earlier run stopped."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from fractions import Fraction
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

from ..errors import RequestError
from .answerer import Answerer
from .disk import DiskThread
from .errors import BatchError
from .ledger import Ledger, LedgerEntry
from .lines import ENDPOINTS, Request
from .results import Failure, Result, ResultFile, Tally

# One trip to the disk thread for each line would leave a fast engine waiting.
READ_AHEAD_LINES, READ_AHEAD_BYTES = 128, 1 << 20


class Batch:
    """Gives each line exactly one result, however often it is interrupted.

    The files belong to one thread, which runs every method that is not a coroutine.
    """

    _ledger: Ledger
    _output: ResultFile
    _errors: ResultFile

    def __init__(self, of_files: bool) -> None:
        self.tally = Tally()
        self.cut_short = 0  # answers that reached max_tokens or ended in a loop
        self.first_failure: Failure | None = None
        self._checkpoints: set[str] = set()  # of the answers so far
        self._of_files = of_files
        self._has_failures_to_drop = False
        self._thread = DiskThread()
        self._files = ExitStack()

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        source: Path,
        output: Path,
        errors: Path | None = None,
        *,
        endpoints: Sequence[str] = ENDPOINTS,
        salt: str = "",
        retry_failed: bool = False,
        of_files: bool = False,
    ) -> AsyncGenerator[Self]:
        """Failures go to `errors`, or else to `output`. The salt makes result ids unique.

        If the lines were made `of_files`, messages name those and not the lines.
        """
        batch = cls(of_files)
        try:
            await batch._thread.run_steps(batch._scan(source, endpoints, salt))
            await batch._thread.run_steps(batch._recover(output, errors, retry_failed))
            yield batch
        finally:
            await batch._thread.close(batch._files.close)

    async def run(self, answerer: Answerer) -> None:
        """Answers every line that has no result. May be cancelled at any time."""
        if self._checkpoints - {answerer.checkpoint}:
            raise BatchError(
                f"{self._output.path} holds {self.tally.completed} answer(s) from another model. "
                "Resume with that model, or name another output."
            )
        if self._has_failures_to_drop:
            await self._thread.run_steps(self._errors.drop_failures())
        try:
            await self._answer_all(answerer)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def abandon(self, reason: RequestError) -> None:
        """Fails every line that has no result."""
        entries = self._ledger.unsettled()
        await self._thread.run_steps(self._record(Result.failed(each, reason)) for each in entries)

    async def _answer_all(self, answerer: Answerer) -> None:
        free, freed = Fraction(1), asyncio.Event()

        async def settle(entry: LedgerEntry, request: Request, share: Fraction) -> None:
            nonlocal free
            reread = partial(self._thread.run, self._ledger.request, entry)
            try:
                body = await answerer.answer(request, entry.id, reread)
                result = Result.answered(entry, body, answerer.checkpoint)
            except RequestError as error:
                result = Result.failed(entry, error, self._of_files)
            await self._thread.run(self._record, result)
            free += share
            freed.set()

        async with asyncio.TaskGroup() as open_lines:
            async for entry, request in self._requests():
                share = answerer.share(request)
                while share > free:  # every open line has a deadline, which bounds this wait
                    freed.clear()
                    await freed.wait()
                free -= share
                open_lines.create_task(settle(entry, request, share))

    async def _requests(self) -> AsyncIterator[tuple[LedgerEntry, Request]]:
        entries = self._ledger.unsettled()
        while (requests := await self._thread.run(self._read_ahead, entries)) is not None:
            for request in requests:
                yield request

    def _scan(self, source: Path, endpoints: Sequence[str], salt: str) -> Iterator[None]:
        self._ledger = self._files.enter_context(closing(Ledger(source, endpoints, salt)))
        yield from self._ledger.scan()
        self.tally.total = self._ledger.total

    def _recover(self, output: Path, errors: Path | None, retry_failed: bool) -> Iterator[None]:
        paths = [output, errors] if errors else [output]
        files = [self._files.enter_context(closing(ResultFile(path))) for path in paths]
        self._output, self._errors = files[0], files[-1]
        for file in files:
            for result in file.recover():
                if result.error and retry_failed:
                    self._has_failures_to_drop = True
                elif self._ledger.settle(result.id):
                    self._count(result)
                else:
                    raise _mismatch(file, result, self._of_files)
                yield

    def _read_ahead(
        self, entries: Iterator[LedgerEntry]
    ) -> list[tuple[LedgerEntry, Request]] | None:
        """The next few requests, or None at the end. An invalid line gets its result at once."""
        requests, size, entry = [], 0, None
        for entry in islice(entries, READ_AHEAD_LINES):
            try:
                request = self._ledger.request(entry)
            except RequestError as error:
                self._record(Result.failed(entry, error))
                continue
            requests.append((entry, request))
            if (size := size + request.size) > READ_AHEAD_BYTES:
                break
        return requests if entry else None

    def _record(self, result: Result) -> None:
        (self._errors if result.error else self._output).append(result)
        self._count(result)

    def _count(self, result: Result) -> None:
        self.tally.count(result)
        self.cut_short += result.is_cut_short
        self.first_failure = self.first_failure or result.error
        if result.checkpoint:
            self._checkpoints.add(result.checkpoint)


def _mismatch(file: ResultFile, result: Result, of_files: bool) -> BatchError:
    name = f"line {result.line}" if result.custom_id is None else repr(result.custom_id)
    fix = "Pass --retry-failed" if result.error else "Delete that result"
    problem = (
        "no input: the file has changed, gone or been named otherwise, or the prompt or a sampling "
        "flag is new"
        if of_files
        else "no line of the batch file, which must have changed or be another one"
    )
    return BatchError(
        f"{file.path} has a result for {name} that matches {problem}. "
        f"{fix}, or name another output."
    )
