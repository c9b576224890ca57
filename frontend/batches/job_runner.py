"""One job's life: waiting for its turn, running, and ending with a result for every line."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..apis.api import Api
from ..async_engine import AsyncEngine
from ..errors import RequestError, internal_error
from .answerer import Answerer
from .batch_run import Batch
from .errors import BatchCancelled, BatchError, BatchExpired, Conflict
from .folder import DataFolder, storage_errors_explained
from .records import Job, Outcome
from .results import Failure
from .store import Store

STORAGE_RETRY_S = 15.0

logger = logging.getLogger("vergence")


@dataclass(frozen=True)
class JobContext:
    """What a server's jobs share."""

    engine: AsyncEngine
    api: Api
    folder: DataFolder
    checkpoint: asyncio.Future[str]  # the model's fingerprint, once it has loaded
    turn_to_run: asyncio.Lock = field(default_factory=asyncio.Lock)
    turn_to_abandon: asyncio.Lock = field(default_factory=asyncio.Lock)


class JobRunner:
    """Every step is idempotent, so the server can be killed at any point."""

    def __init__(self, job: Job, shared: JobContext) -> None:
        self.job = job
        self._shared = shared
        self._deadline: asyncio.Timeout | None = None
        self._ending = False
        self._cancelling = asyncio.Lock()  # a job does not end while a cancellation is being saved

    async def run(self) -> None:
        job = self.job
        try:
            answered = not job.cancelling_at and await self._answer_until_deadline()
            async with self._cancelling:
                self._ending = True
            if not answered:
                await self._retry_on_storage_error(self._abandon)
            outcome = "cancelled" if job.cancelling_at else "completed" if answered else "expired"
            job.problem = None
        except BatchError as error:
            outcome, job.problem = "failed", Failure("invalid_file", str(error))
        except Exception as error:  # whatever it is, no client may be left polling
            logger.exception("The batch %s failed", job.id)
            reported = internal_error(error)
            outcome, job.problem = "failed", Failure(reported.code, reported.message)
        self._ending = True
        await self._retry_on_storage_error(lambda: self._end(outcome))

    async def cancel(self) -> None:
        """Takes effect only once it is on disk, so an error means that the job goes on."""

        def record(store: Store) -> None:
            now = int(time.time())
            store.update_job(replace(self.job, cancelling_at=now))
            self.job.cancelling_at = now  # on this thread, or a queued `save` could undo it

        async with self._cancelling:
            if self.job.cancelling_at:
                return
            if self._ending or (self._deadline and self._deadline.expired()):
                raise Conflict("The batch is ending, so it can no longer be cancelled.")
            await self._shared.folder.use(record)
            if self._deadline and not self._deadline.expired():
                self._deadline.reschedule(0)

    async def save(self) -> None:
        await self._shared.folder.use(lambda store: store.update_job(self.job))

    async def _answer_until_deadline(self) -> bool:
        """False if the job expired or was cancelled first. That deadline bounds every wait here."""
        try:
            async with asyncio.timeout(self.job.expires_at - time.time()) as self._deadline:
                await self._await_own_model()
                await self._retry_on_storage_error(self._answer)
        except TimeoutError:
            return False
        finally:
            self._deadline = None
        return True

    async def _await_own_model(self) -> None:
        if await asyncio.shield(self._shared.checkpoint) != self.job.checkpoint:
            self._report_blocked(
                "model_changed",
                f"This batch is for {self.job.model_names[0]}, and the server now has another "
                "model. Serve that model again to resume it, or cancel it to get its results.",
            )
            await asyncio.Future()

    async def _answer(self) -> None:
        job = self.job
        async with self._shared.turn_to_run, self._open() as batch:
            job.started_at, job.problem = job.started_at or int(time.time()), None
            await self.save()
            engine, api = self._shared.engine, self._shared.api.with_names(job.model_names)
            await batch.run(Answerer(engine, api, job.checkpoint, background=True))

    async def _abandon(self) -> None:
        if self.job.cancelling_at:
            reason = BatchCancelled("The batch was cancelled before this request was answered.")
        else:
            reason = BatchExpired(
                f"The batch's window of {self.job.completion_window} ended before this request "
                "was answered. Send it again, with a longer completion_window."
            )
        async with self._shared.turn_to_abandon, self._open() as batch:
            await batch.abandon(reason)

    async def _end(self, outcome: Outcome) -> None:
        ended = replace(self.job, outcome=outcome, ended_at=int(time.time()))
        await self._shared.folder.use(lambda store: store.end_job(ended))
        counts = ended.tally.completed, ended.tally.failed
        logger.info("The batch %s is %s: %d answered, %d failed", ended.id, outcome, *counts)

    @asynccontextmanager
    async def _open(self) -> AsyncGenerator[Batch]:
        job = self.job
        ids = job.input_file_id, *job.result_file_ids
        paths = await self._shared.folder.use(lambda s: [s.contents / i for i in ids])
        async with Batch.open(*paths, endpoints=[job.endpoint], salt=job.id) as batch:
            job.tally = batch.tally
            yield batch

    async def _retry_on_storage_error(self, step: Callable[[], Awaitable[None]]) -> None:
        """A full or failing disk pauses the job, which loses nothing."""
        while True:
            try:
                with storage_errors_explained():
                    return await step()
            except RequestError as error:
                self._report_blocked(error.code, f"{error.message} The batch will then carry on.")
            await asyncio.sleep(STORAGE_RETRY_S)

    def _report_blocked(self, code: str, message: str) -> None:
        if (problem := Failure(code, message)) != self.job.problem:
            logger.warning("The batch %s is held up. %s", self.job.id, message)
        self.job.problem = problem
