"""Measures what the frontend and the core can carry, over a worker that computes nothing."""

import time
from statistics import median

import uvloop
from rich.console import Console
from rich.table import Table

from ...engine.ipc.heap import freeze_gc_heap
from ...engine.protocol import Limits, PromptTokens, Sampling, Shared, Submit
from ...engine.scheduler.blocks import blocks_for
from ...engine.scheduler.request import Request
from ...engine.scheduler.scheduler import Scheduler
from ..client import Client
from ..photos import user_turn
from ..server import LocalServer
from ..workloads import Inputs, greedy
from . import idle_worker
from .idle_server import idle_server
from .targets import verdict

STREAMS, MANY_STREAMS = 256, 2560
PROMPT_TOKENS, ANSWER_TOKENS = 100, 256
ROUNDS = 5
# A reader that falls behind gets many tokens in a chunk, which is cheap. At a GPU's pace it has to
# keep up, with a chunk for nearly every token.
PACED_STEP_S = 0.015
REQUEST_TIMEOUT_S = 120.0
LEAST_TOKENS_PER_S = 10_000
LONGEST_STEP_S = 1e-3


def run() -> bool:
    """Whether every target is met."""
    tokens_per_s, _ = _streamed_rates(step_s=0)
    _, chunks_per_s = _streamed_rates(PACED_STEP_S)
    freeze_gc_heap()  # as the core does
    steps = [(_step_s(STREAMS), _step_s(MANY_STREAMS)) for _ in range(ROUNDS)]
    few, many = map(median, zip(*steps, strict=True))
    growth, batch_growth = many / few, MANY_STREAMS // STREAMS
    rows = [
        (
            f"{STREAMS} streams over HTTP",
            f"{tokens_per_s:,.0f} tokens/s",
            f"≥ {LEAST_TOKENS_PER_S:,}",
            tokens_per_s >= LEAST_TOKENS_PER_S,
        ),
        (
            f"The same, with steps of {PACED_STEP_S * 1e3:g} ms",
            f"{chunks_per_s:,.0f} chunks/s",
            f"≥ {LEAST_TOKENS_PER_S:,}",
            chunks_per_s >= LEAST_TOKENS_PER_S,
        ),
        (
            f"A scheduler step of {STREAMS}",
            f"{few * 1e3:.2f} ms",
            f"≤ {LONGEST_STEP_S * 1e3:g} ms",
            few <= LONGEST_STEP_S,
        ),
        (
            f"A scheduler step of {MANY_STREAMS:,}",
            f"{many * 1e3:.2f} ms, {growth:.1f}x",
            f"≤ {batch_growth}x",
            growth <= batch_growth,
        ),
    ]
    table = Table("", "Vergence", "Target", "Met", title=f"Median of {ROUNDS}")
    for *cells, met in rows:
        table.add_row(*cells, verdict(met))
    Console().print(table)
    return all(met for *_, met in rows)


def _streamed_rates(step_s: float) -> tuple[float, float]:
    """Tokens and chunks a second."""
    with idle_server(STREAMS, step_s) as server:
        _warm_up, *rounds = (uvloop.run(_stream(server)) for _ in range(1 + ROUNDS))
    tokens, chunks = map(median, zip(*rounds, strict=True))
    return tokens, chunks


async def _stream(server: LocalServer) -> tuple[float, float]:
    inputs = Inputs.new()
    bodies = [greedy(user_turn(inputs.tag(n)), ANSWER_TOKENS) for n in range(STREAMS)]
    async with Client(server.base_url, REQUEST_TIMEOUT_S) as client:
        seconds, replies = await client.time_in_full(bodies)
    chunks = sum(len(reply.output_times) for reply in replies)
    return STREAMS * ANSWER_TOKENS / seconds, chunks / seconds


def _step_s(streams: int) -> float:
    """The mean time to plan a decode step and to take its result in, over whole answers."""
    context = PROMPT_TOKENS + ANSWER_TOKENS
    limits = Limits(
        max_model_len=context,
        kv_blocks=streams * (blocks_for(context) + 1),
        step_sequences=streams,
        step_tokens=streams * PROMPT_TOKENS,
    )
    scheduler, rows = Scheduler(limits, prefix_caching=True), idle_worker.IdleRows()
    for number in range(streams):
        prompt, sampling = [number] * PROMPT_TOKENS, Sampling(max_tokens=ANSWER_TOKENS)
        scheduler.add(Request(Submit(number, Shared(PromptTokens(prompt)), sampling)))
    times = []
    while len(scheduler):
        began = time.perf_counter()
        step = scheduler.plan()
        planning_s = time.perf_counter() - began
        assert step is not None
        result = rows.step(step.plan)
        began = time.perf_counter()
        scheduler.complete(step, result)
        times.append(planning_s + time.perf_counter() - began)
    _prefill, *decodes = times
    return sum(decodes) / len(decodes)
