"""`vergence bench compare`: times Vergence and the transformers baseline on the same inputs."""

import asyncio
import difflib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

import psutil
import uvloop
from rich.console import Console

from ...engine.checkpoint import Checkpoint
from ...engine.config import EngineConfig
from ...engine.errors import VergenceError
from ...engine.specs import is_native, read_spec
from ..client import STREAMED, Client, Json, Reply
from ..extra import require_photos
from ..server import NO_SPECULATION, LocalServer
from ..workloads import PASSAGE, WORKLOADS, Inputs, image_warm_up, text_warm_up
from .targets import Readings, table

ROWS = ("photo", "follow-up", "moved", "crowd", "solo", "many", "screenshot", "pause", "copy")
# The row that each of these is measured against.
COMPARED_WITH = {"follow-up": "photo", "moved": "photo", "copy": "solo"}
BASELINE_ROWS = ("photo", "crowd", "solo", "many")
TEXT_ROWS = {"solo", "many", "copy"}
REQUEST_TIMEOUT_S = 1800.0
MEMORY_INTERVAL_S = 0.5
POLL_INTERVAL_S = 0.01
MIN_COPIED_WORDS = 4

RunBaseline = Callable[[list[Json]], tuple[float, int]]


def compare(
    model: str, serve_flags: list[str], rounds: int, only: Collection[str], with_baseline: bool
) -> Readings:
    """Prints each figure beside its target. One server runs at a time, as a GPU holds only one."""
    chosen = {*only, *(COMPARED_WITH[row] for row in only if row in COMPARED_WITH)}
    if chosen - TEXT_ROWS:
        require_photos()
    checkpoint = Checkpoint.open(model)
    text_only = is_native(checkpoint, EngineConfig()) and read_spec(checkpoint).vision is None
    if text_only and (with_baseline or chosen - TEXT_ROWS):
        raise VergenceError(f"{model} takes no images. Add --only solo many copy --no-baseline.")
    checkpoint.fetch_weights()  # so that the start-up time leaves out the download
    readings: Readings = defaultdict(list)
    plain = [row for row in ROWS if row in chosen and row != "copy"]
    phases = [(plain, [*serve_flags, *NO_SPECULATION])]
    if "copy" in chosen:
        phases.append((["copy"], serve_flags))
    for rows, flags in phases:
        began = time.perf_counter()
        with LocalServer(model, *flags) as server:
            readings["start"].append(time.perf_counter() - began)
            baseline = None
            if with_baseline and set(rows) & set(BASELINE_ROWS):
                from .baseline import Baseline  # imports torch

                baseline = Baseline(model).run
            uvloop.run(_measure(server, baseline, rows, rounds, readings))
    console = Console()
    console.print(table(readings, rounds))
    console.print(f"Peak memory: {max(readings['memory']) / 1e9:.2f} GB.")
    return readings


def copied_share(text: str, passage: str) -> float:
    """The share of the text's words that follow the passage in order. Repetition counts once."""
    words = text.split()
    runs = difflib.SequenceMatcher(None, words, passage.split(), False).get_matching_blocks()
    return sum(run.size for run in runs if run.size >= MIN_COPIED_WORDS) / max(len(words), 1)


def longest_pause(times: list[float], start: float, stop: float) -> float:
    """The longest gap between two times that overlaps the period from start to stop."""
    return max(b - a for a, b in itertools.pairwise(times) if b > start and a < stop)


async def _measure(
    server: LocalServer,
    baseline: RunBaseline | None,
    rows: list[str],
    rounds: int,
    readings: Readings,
) -> None:
    """Interleaves the server and the baseline, so that host noise affects both alike."""
    console = Console(stderr=True, log_path=False)
    async with Client(server.base_url, REQUEST_TIMEOUT_S) as client:
        warm_ups = [] if TEXT_ROWS.issuperset(rows) else [[image_warm_up(Inputs.new())]]
        for bodies in [*warm_ups, text_warm_up(Inputs.new())]:
            await client.time_in_full(bodies)
            if baseline:
                baseline(bodies)
        watcher = asyncio.create_task(_watch_memory(server, readings["memory"]))
        for number in range(1, rounds + 1):
            inputs = Inputs.new()  # shared, so that the rows of a round use the same photo
            for row in rows:
                console.log(f"Round {number}: {row}")
                if row == "pause":
                    await _measure_pause(client, readings)
                else:
                    await _measure_workload(client, baseline, row, inputs, readings)
        watcher.cancel()


async def _measure_workload(
    client: Client, baseline: RunBaseline | None, name: str, inputs: Inputs, readings: Readings
) -> None:
    workload = WORKLOADS[name]
    if workload.setup:
        seconds, _ = await client.time_in_full([workload.setup(inputs)])
        readings[f"{name} setup"].append(seconds)
    bodies = workload.first_bodies(inputs)
    seconds, replies = await client.time_in_full(bodies)
    readings[name].append(_score(name, bodies, seconds))
    if name == "copy":
        readings["copied"].append(copied_share(replies[0].text, PASSAGE))
    if baseline and name in BASELINE_ROWS:
        seconds, expected = baseline(bodies)
        readings[f"{name} baseline"].append(_score(name, bodies, seconds))
        prompt_tokens = sum(reply.usage.prompt_tokens or 0 for reply in replies)
        if prompt_tokens != expected:
            raise VergenceError(
                f"Unequal work in {name}: {prompt_tokens} prompt tokens, "
                f"against the baseline's {expected}."
            )


def _score(name: str, bodies: list[Json], seconds: float) -> float:
    if name in TEXT_ROWS:
        return sum(body["max_tokens"] for body in bodies) / seconds
    return len(bodies) / seconds if name == "crowd" else seconds


async def _measure_pause(client: Client, readings: Readings) -> None:
    inputs, stream = Inputs.new(), Reply()
    photo = WORKLOADS["photo"].first_bodies(inputs)
    # No max_tokens, so that it outlasts the photo. With logprobs, every token gets a chunk.
    (essay,) = WORKLOADS["solo"].first_bodies(inputs)
    essay |= STREAMED | {"max_tokens": None, "logprobs": True}
    running = asyncio.create_task(client.ask(essay, stream))

    async def output_after(moment: float) -> None:
        while not stream.output_times or stream.output_times[-1] <= moment:
            if running.done():
                raise VergenceError(
                    f"The stream ended before the photo: {stream.failure or 'full'}"
                )
            await asyncio.sleep(POLL_INTERVAL_S)

    try:
        await output_after(0)
        seconds, (reply,) = await client.time_in_full(photo)
        await output_after(reply.ended_at)
    finally:
        running.cancel()
    readings["pause"].append(longest_pause(stream.output_times, reply.sent_at, reply.ended_at))
    readings["pause photo"].append(seconds)


async def _watch_memory(server: LocalServer, totals: list[float]) -> None:
    processes = server.processes().values()
    while True:
        with suppress(psutil.Error):  # if a process has died, a request will fail too
            totals.append(sum(process.memory_info().rss for process in processes))
        await asyncio.sleep(MEMORY_INTERVAL_S)
