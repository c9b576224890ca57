"""Watches requests and the core's messages, and keeps the metrics and the log."""

import asyncio
import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NoReturn

from ...engine.config import EngineConfig
from ...engine.logs import ACTIVITY_LOGGER
from ...engine.protocol import Limits, Outputs, Started, Stats
from ..errors import EngineCrashed, RequestError
from .activity import Activity
from .log_lines import Summary, describe_request
from .metrics import Metrics
from .trace import Lane, Trace

SUMMARY_EVERY_S = 10.0

logger = logging.getLogger(ACTIVITY_LOGGER)
_served: ContextVar[Trace | None] = ContextVar("served", default=None)

LaneOf = Callable[[int], Lane | None]  # by the id that the core knows


class Monitor:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.activity = Activity()
        self.metrics = Metrics(config.model, self.activity)
        self._summarizing: asyncio.Task[NoReturn] | None = None

    def start(self, limits: Limits) -> None:
        self.activity.kv_blocks = limits.kv_blocks
        self.metrics.describe_cache(self._config, limits)
        if not self._config.disable_log_stats:
            self._summarizing = asyncio.create_task(self._summarize())

    async def close(self) -> None:
        self.activity.core_is_up = False
        if self._summarizing:
            self._summarizing.cancel()
            await asyncio.wait([self._summarizing])

    # Requests

    @contextmanager
    def serving(self, request_id: str | None = None) -> Generator[Trace]:
        """Makes one request of all that the block asks of the engine."""
        with self._tracing(request_id) as trace:
            token = _served.set(trace)
            try:
                yield trace
            except Exception as error:
                if not isinstance(error, RequestError):
                    trace.raised = EngineCrashed  # as its client is told
                raise
            finally:
                _served.reset(token)

    def request(self) -> AbstractContextManager[Trace]:
        """The request that is being served, or else a new one for the length of the block."""
        return nullcontext(trace) if (trace := _served.get()) else self._tracing(None)

    @contextmanager
    def _tracing(self, request_id: str | None) -> Generator[Trace]:
        trace = Trace(request_id or f"req_{uuid.uuid4().hex}", self.activity.clock)
        self.activity.open[trace] = None
        try:
            yield trace
        except RequestError as error:
            trace.raised = type(error)
            raise
        finally:
            self._end(trace)

    def _end(self, trace: Trace) -> None:
        activity, error = self.activity, trace.error
        del activity.open[trace]
        trace.charge()
        activity.counts.ended_requests += 1
        for lane in trace.lanes:
            reason = lane.finish_reason or ("error" if error else "abort")
            activity.finish_reasons["stop" if reason == "tool_calls" else reason] += 1
        if error:
            activity.failures[error.code] += 1
        elif trace.finished and trace.has_answered:
            self.metrics.observe_finished(trace)
        if not self._config.disable_log_requests and logger.isEnabledFor(logging.INFO):
            logger.info("%s", describe_request(trace))

    # The core

    def core_is_ready(self) -> None:
        self.activity.core_is_up, self.activity.clock.stepped_at = True, time.monotonic()

    def core_has_failed(self, *, restarting: bool) -> None:
        self.activity.forget_core()
        self.activity.counts.restarts += restarting

    def observe(self, message: Started | Outputs, lane_of: LaneOf) -> None:
        """Comes before the journal applies the message, which may end its requests."""
        if isinstance(message, Started):
            self._observe_start(message, lane_of)
        else:
            self._observe_step(message.stats)
            self._observe_tokens(message, lane_of)

    def _observe_start(self, message: Started, lane_of: LaneOf) -> None:
        self.activity.started_since_step += len(message.cached_tokens)
        for request_id, cached_tokens in message.cached_tokens.items():
            if not (lane := lane_of(request_id)):
                continue
            if lane.choice == 0 and lane.cached_tokens is None:
                lane.trace.cached_tokens += cached_tokens
                if self._config.enable_prefix_caching:
                    self.activity.counts.prefix_queries += lane.prompt_tokens
                    self.activity.counts.prefix_hits += cached_tokens
            lane.start(cached_tokens)

    def _observe_step(self, new: Stats) -> None:
        activity, metrics = self.activity, self.metrics
        old, activity.stats = activity.stats, new
        activity.started_since_step = 0
        activity.clock.stepped_at = time.monotonic()
        activity.clock.encoder_s += new.encoder_s - old.encoder_s
        if tokens := _computed(new) - _computed(old):
            metrics.step_tokens.observe(tokens)
        if sequences := new.batched_sequences - old.batched_sequences:
            metrics.batch_size.observe(sequences)
        if items := new.encoded_items - old.encoded_items:
            metrics.vision_batch_size.observe(items)

    def _observe_tokens(self, message: Outputs, lane_of: LaneOf) -> None:
        """The only work done for each token. Streams that last moved together are one group."""
        now, tokens, last_times = self.activity.clock.stepped_at, 0, []
        for output in message.outputs:
            if output.samples and (lane := lane_of(output.request_id)):
                tokens += len(output.samples)
                last_times.append(lane.last_token_at)
                lane.last_token_at = now
                if lane.phase != "decode":
                    self._begin_decoding(lane, now)
        self.activity.counts.generated_tokens += tokens
        for last_time, streams in Counter(last_times).items():
            if last_time:
                self.metrics.token_gap.observe(now - last_time, streams)

    def _begin_decoding(self, lane: Lane, now: float) -> None:
        lane.move("decode", at=now)
        if lane.first_token_at:
            return
        lane.first_token_at = now
        if lane.choice == 0:
            self.activity.counts.prompt_tokens += lane.prompt_tokens
            self.activity.counts.cached_tokens += lane.cached_tokens or 0
        if not lane.trace.has_answered:
            lane.trace.has_answered = True
            self.metrics.first_token.observe(now - lane.trace.arrived_at)

    async def _summarize(self) -> NoReturn:
        """On a timer of its own, so that it goes on when the engine stalls."""
        summary = Summary(self.activity)
        while True:
            await asyncio.sleep(SUMMARY_EVERY_S)
            if line := summary.line():
                logger.info("%s", line)


def _computed(stats: Stats) -> int:
    return stats.prefill_tokens + stats.decode_tokens
