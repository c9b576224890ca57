"""The server's batch jobs. They run one at a time, oldest first, and outlive the server."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from ...engine.errors import StartupError
from ..apis.api import Api
from ..async_engine import AsyncEngine
from ..errors import EngineUnavailable, RequestError, ServerOverloaded
from .errors import Conflict
from .fingerprint import fingerprint
from .folder import DataFolder, default_data_dir
from .job_runner import JobContext, JobRunner
from .records import Job
from .store import Store, new_id

Returned = TypeVar("Returned")

MAX_UNFINISHED_JOBS = 1024
UPKEEP_EVERY_S = 2.0
STOP_TIMEOUT_S = 5.0

logger = logging.getLogger("vergence")


class Jobs:
    def __init__(self, engine: AsyncEngine, api: Api, data_dir: str | None) -> None:
        self._engine = engine
        self._model_names = api.model_names
        self._folder = DataFolder(Path(data_dir) if data_dir else default_data_dir())
        self._folder_was_named = bool(data_dir)
        self._shared = JobContext(engine, api, self._folder, asyncio.Future())
        self._unfinished: dict[str, JobRunner] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._claimed = self._stopped = False

    async def open(self) -> None:
        """Locks a --data-dir at once, and the default folder on first use unless it has work."""
        try:
            if self._folder_was_named or await self._has_work():
                await self._claim()
        except RequestError as error:
            if self._folder_was_named:
                raise StartupError(error.message) from None
            logger.info("Batches are unavailable for now. %s", error.message)

    async def start(self) -> None:
        """Lets jobs run. Call it once the engine has started."""
        try:
            engine = self._engine
            checkpoint = await asyncio.to_thread(fingerprint, engine.checkpoint, engine.config)
        except OSError as error:
            logger.warning("Batches will not resume after a restart: %s", error)
            checkpoint = secrets.token_hex(8)
        self._shared.checkpoint.set_result(checkpoint)

    async def stop(self) -> None:
        """Withdraws all batch work from the engine. The next server resumes it."""
        self._stopped = True
        self._shared.checkpoint.cancel()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=STOP_TIMEOUT_S)

    async def close(self) -> None:
        await self.stop()
        await self._folder.close()

    async def use(self, action: Callable[[Store], Returned]) -> Returned:
        await self._claim()
        return await self._folder.use(action)

    async def locate_file(self, file_id: str) -> Path:
        _, path = await self.use(lambda store: store.locate(file_id))
        return path

    def current(self, job: Job) -> Job:
        """The job in memory, if it is unfinished: its row in the database lags behind."""
        runner = self._unfinished.get(job.id)
        return runner.job if runner and not job.outcome else job

    async def get(self, job_id: str) -> Job:
        return self.current(await self.use(lambda store: store.get(Job, job_id)))

    async def create(
        self,
        input_file_id: str,
        endpoint: str,
        *,
        completion_window: str,
        window_s: int,
        output_lifetime_s: int | None,
        metadata: dict[str, str] | None,
    ) -> Job:
        if self._stopped or not self._engine.started:
            raise EngineUnavailable(self._engine.problem or "The server is shutting down.")
        if len(self._unfinished) >= MAX_UNFINISHED_JOBS:
            raise ServerOverloaded(
                f"{MAX_UNFINISHED_JOBS} batches are unfinished, which is the limit. "
                "Cancel some, or let them end."
            )
        now = int(time.time())
        job = Job(
            id=new_id("batch_"),
            endpoint=endpoint,
            input_file_id=input_file_id,
            model_names=self._model_names,
            checkpoint=await asyncio.shield(self._shared.checkpoint),
            completion_window=completion_window,
            output_lifetime_s=output_lifetime_s,
            metadata=metadata,
            created_at=now,
            expires_at=now + window_s,
        )
        await self.use(lambda store: store.add_job(job))
        self._start_job(job)
        return job

    async def cancel(self, job_id: str) -> Job:
        job = await self.get(job_id)
        if runner := self._unfinished.get(job.id):
            await runner.cancel()
        elif not job.cancelling_at:
            raise Conflict(f"The batch is {job.status}, so it can no longer be cancelled.")
        return job

    async def _has_work(self) -> bool:
        if not await self._folder.exists():
            return False
        if await self._folder.use(Store.unfinished_jobs):
            return True
        await self._folder.release()
        return False

    async def _claim(self) -> None:
        if self._claimed:
            return
        jobs = await self._folder.use(Store.unfinished_jobs)
        if not self._claimed:  # another request may have got here first
            self._claimed = True
            logger.info("Batches are kept in %s; %d to resume", self._folder.path, len(jobs))
            self._spawn(self._upkeep)
            for job in jobs:
                self._start_job(job)

    def _start_job(self, job: Job) -> None:
        runner = self._unfinished[job.id] = JobRunner(job, self._shared)

        async def run_to_end() -> None:
            await runner.run()
            del self._unfinished[job.id]

        self._spawn(run_to_end)

    def _spawn(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if not self._stopped:
            task = asyncio.create_task(function())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _upkeep(self) -> None:
        """Deletes what has expired, and saves progress for the next server to show."""
        while True:
            try:
                await self._folder.use(Store.delete_expired_files)
                for runner in [each for each in self._unfinished.values() if each.job.started_at]:
                    await runner.save()
            except RequestError as error:  # jobs and requests will hit it too, and report it
                logger.debug("Upkeep of the data folder failed: %s", error)
            await asyncio.sleep(UPKEEP_EVERY_S)
