"""Traces requests and the core's steps, and keeps the metrics and the log up to date."""

import asyncio
import logging
import time
import uuid
from collections.abc import Generator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ...engine.config import EngineConfig
from ...engine.logs import ACTIVITY_LOGGER, FIELDS, uses_json
from ...engine.protocol import Limits, Stats
from ..errors import EngineCrashed, RequestError
from .activity import Activity
from .log_lines import Summary, describe_request, request_fields
from .metrics import Metrics
from .trace import RequestTrace

SUMMARY_EVERY_S = 10.0

logger = logging.getLogger(ACTIVITY_LOGGER)


class Monitor:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.activity = Activity(config.enable_prefix_caching, config.data_parallel_size)
        self.metrics = Metrics(config.model, self.activity)
        self._summarizing: asyncio.Task[NoReturn] | None = None

    def start(self, limits: Limits, model_commit: str | None = None) -> None:
        self.activity.kv_blocks = limits.kv_blocks
        self.metrics.describe_cache(self._config, limits)
        self.metrics.describe_build(model_commit)
        if not self._config.disable_log_stats:
            self._summarizing = asyncio.create_task(self._summarize())

    async def close(self) -> None:
        for core in self.activity.cores:
            core.is_up = False
        if self._summarizing:
            self._summarizing.cancel()
            await asyncio.wait([self._summarizing])

    @contextmanager
    def request(self, request_id: str | None = None) -> Generator[RequestTrace]:
        """Traces one request, which is logged and counted when the block ends."""
        trace = RequestTrace(request_id or f"req_{uuid.uuid4().hex}", self.activity.counts)
        self.activity.open[trace] = None
        try:
            yield trace
        except RequestError as error:
            trace.raised, trace.param = type(error), error.param
            raise
        finally:
            self._end(trace)

    @contextmanager
    def serving(self, request_id: str | None = None) -> Generator[RequestTrace]:
        """Like `request`, where the block is all our own code, so any exception is our failure."""
        with self.request(request_id) as trace:
            try:
                yield trace
            except Exception:
                trace.raised = EngineCrashed  # `request` overrides this for a RequestError
                raise

    def refused(self, request_id: str | None, error: RequestError) -> None:
        """Logs and counts an error response that no trace has seen."""
        with suppress(RequestError), self.request(request_id):
            raise error.detached()

    def core_is_ready(self, replica: int = 0) -> None:
        core = self.activity.cores[replica]
        core.is_up, core.last_step_at = True, time.monotonic()

    def core_has_failed(self, replica: int = 0, *, restarting: bool) -> None:
        self.activity.forget_core(replica)
        self.activity.counts.restarts += restarting

    def step_finished(self, new: Stats, replica: int = 0) -> None:
        core, metrics = self.activity.cores[replica], self.metrics
        old, core.stats, core.last_step_at = core.stats, new, time.monotonic()
        if tokens := _computed_tokens(new) - _computed_tokens(old):
            metrics.step_tokens.observe(tokens)
        if sequences := new.batched_sequences - old.batched_sequences:
            metrics.batch_size.observe(sequences)
        if items := new.encoded_items - old.encoded_items:
            metrics.vision_batch_size.observe(items)

    def _end(self, trace: RequestTrace) -> None:
        activity, error = self.activity, trace.error
        del activity.open[trace]
        trace.charge()
        activity.counts.ended_requests += 1
        for choice in trace.choices:
            reason = choice.finish_reason or ("error" if error else "abort")
            activity.finish_reasons["stop" if reason == "tool_calls" else reason] += 1
        if error:
            activity.failures[error.code] += 1
        elif trace.finished and trace.has_token:
            self.metrics.observe_finished(trace)
        if not self._config.disable_log_requests and logger.isEnabledFor(logging.INFO):
            line = describe_request(trace, names_replica=len(activity.cores) > 1)
            logger.info("%s", line, extra={FIELDS: request_fields(trace)} if uses_json() else None)

    async def _summarize(self) -> NoReturn:
        """On a timer of its own, so that it goes on when the engine stalls."""
        summary = Summary(self.activity)
        while True:
            await asyncio.sleep(SUMMARY_EVERY_S)
            if line := summary.line():
                logger.info("%s", line)


def _computed_tokens(stats: Stats) -> int:
    return stats.prefill_tokens + stats.decode_tokens
