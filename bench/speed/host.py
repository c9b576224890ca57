"""The host's work for a step of Qwen2.5-VL-7B on an H100, measured with no GPU. See bench/meta."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from rich.console import Console
from rich.table import Table

from ...engine.protocol import BLOCK_SIZE, Chunk, NewRow, Plan, Sampling
from ..gpu.models import GENERATION, QWEN_7B, write_settings
from ..meta.cuda import H100
from ..meta.gpu import MetaGpu
from ..meta.worker import MetaWorker, meta_worker

BATCHES = (1, 64, 256)
PROMPT_TOKENS, NEW_PROMPT_TOKENS, STEPS = 16, 200, 15
PUBLISHED = Sampling(max_tokens=999, repetition_penalty=GENERATION["repetition_penalty"])
TOP_P = replace(PUBLISHED, temperature=0.7, top_p=0.9, presence_penalty=1.5)


class StepCost(NamedTuple):
    seconds: float
    launches: int  # of ops, copies, kernels and graphs


def run() -> bool:
    """Whether the launches are as many at every batch size."""
    table, constant = Table("Step", *(f"Batch {size}" for size in BATCHES)), True
    with tempfile.TemporaryDirectory() as folder:
        write_settings(Path(folder), QWEN_7B)
        with meta_worker(gpu := MetaGpu(H100), folder) as worker:
            for name, sampling, mixed in (
                ("Decode, published defaults", PUBLISHED, False),
                ("Decode, top-p and two penalties", TOP_P, False),
                (f"Decode beside a prompt of {NEW_PROMPT_TOKENS}", PUBLISHED, True),
            ):
                costs = [step_cost(worker, gpu, size, sampling, mixed) for size in BATCHES]
                table.add_row(name, *(f"{1e3 * s:.1f} ms, {n} launches" for s, n in costs))
                constant &= len({cost.launches for cost in costs}) == 1
    Console().print(table)
    return constant


def step_cost(
    worker: MetaWorker, gpu: MetaGpu, batch: int, sampling: Sampling, mixed: bool = False
) -> StepCost:
    """The median, less the time that stands in for CUDA's own calls."""
    costs = []
    for plan in _plans(batch, sampling, mixed):
        before = StepCost(time.thread_time() - gpu.ops.seconds, gpu.launches.total())
        worker.call(plan)
        seconds = time.thread_time() - gpu.ops.seconds - before.seconds
        costs.append(StepCost(seconds, gpu.launches.total() - before.launches))
    seconds, launches = zip(*costs[1:], strict=True)
    return StepCost(statistics.median(seconds), statistics.median_low(launches))


def _plans(batch: int, sampling: Sampling, mixed: bool) -> Iterator[Plan]:
    """A prefill and then the steps. In a mixed one, the last row is a new request's."""
    blocks, decoding = count(), range(batch - mixed)

    def begin(rows: range, length: int) -> tuple[list[NewRow], list[Chunk]]:
        needed = range((length + STEPS) // BLOCK_SIZE + 1)
        new_rows = [NewRow(row, [0] * length, length, [], sampling) for row in rows]
        return new_rows, [Chunk(row, 0, length, [next(blocks) for _ in needed]) for row in rows]

    new_rows, chunks = begin(decoding, PROMPT_TOKENS)
    yield Plan(new_rows=new_rows, chunks=chunks)
    for at in range(PROMPT_TOKENS, PROMPT_TOKENS + STEPS):
        new_rows, chunks = begin(range(decoding.stop, batch), NEW_PROMPT_TOKENS)
        yield Plan(
            new_rows=new_rows, chunks=[*(Chunk(row, at, at + 1) for row in decoding), *chunks]
        )
