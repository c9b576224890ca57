"""`vergence bench compare`: times Vergence, the baseline and the peers on the same inputs."""

import asyncio
import difflib
import itertools
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from statistics import median

import psutil
import uvloop
from rich.console import Console

from ...engine.checkpoint import Checkpoint
from ...engine.config import EngineConfig
from ...engine.errors import VergenceError
from ...engine.specs import is_native, read_spec
from ..cache import built
from ..client import STREAMED, Client, Json, Reply, time_requests
from ..extra import require_photos
from ..peers.lineup import BASELINE, NO_PEERS, PeerOptions
from ..peers.panel import Panel, Work
from ..peers.report import best_peer, peer_table, print_notes
from ..processor import describe_host, isa_environment
from ..server import NO_SPECULATION, LocalServer
from ..workloads import PASSAGE, WORKLOADS, Inputs, image_warm_up, text_warm_up, untiled_warm_up
from .busy_loop import busy_loop
from .starts import Starts
from .targets import TARGETS, Readings, table

ROWS = ("photo", "follow-up", "moved", "crowd", "solo", "many", "screenshot", "pause", "copy")
BUSY = "busy"  # solo beside a busy loop; it is measured only on request
REAL_SIZE_ROWS = ("photo", "solo", "many")
# The row that each of these is measured against.
COMPARED_WITH = {"follow-up": "photo", "moved": "photo", "copy": "solo", BUSY: "solo"}
BASELINE_ROWS = ("photo", "crowd", "solo", "many")
TEXT_ROWS = {"solo", "many", "copy", BUSY}
REQUEST_TIMEOUT_S = 1800.0
MEMORY_INTERVAL_S = 0.5
POLL_INTERVAL_S = 0.01
MIN_COPIED_WORDS = 4


def compare(
    model: str,
    serve_flags: list[str],
    rounds: int,
    only: Collection[str],
    with_baseline: bool,
    options: PeerOptions = NO_PEERS,
    real_size: bool = False,
) -> Readings:
    """Prints each figure beside its target. One server runs at a time, as a GPU holds only one."""
    chosen = {*only, *(COMPARED_WITH[row] for row in only if row in COMPARED_WITH)}
    env, serve_flags = isa_environment(options.isa), [*options.serve_flags, *serve_flags]
    checkpoint = _open(model, chosen, with_baseline or bool(options.places))
    warm_ups = [text_warm_up(Inputs.new()), text_warm_up(Inputs.new())[:1]]
    if chosen - TEXT_ROWS:
        warm_ups.insert(0, [(untiled_warm_up if real_size else image_warm_up)(Inputs.new())])
    if chosen.isdisjoint(BASELINE_ROWS):
        panel = Panel([], warm_ups)
    else:
        panel = Panel.prepare(checkpoint, options, with_baseline, warm_ups)
    readings: Readings = defaultdict(list)
    plain_flags = [*serve_flags, *NO_SPECULATION]
    with Starts(model, env) as starts:
        with starts.server(plain_flags):
            pass  # the first start packs the weights, and later ones read them back
        with starts.server(plain_flags) as server, panel.running():
            plain = [each.row for each in TARGETS if each.row in chosen - {"copy"}]
            _measure(server, panel, warm_ups, plain, rounds, readings)
        if "copy" in chosen:
            with starts.server(serve_flags) as server:
                _measure(server, panel, warm_ups, ["copy"], rounds, readings)
    readings["first start"], readings["start"] = starts.seconds[:1], starts.seconds[1:]
    panel.finish()

    console = Console()
    units = {each.row: each.unit for each in TARGETS if each.row in chosen & {*BASELINE_ROWS}}
    peers = _add_peer_readings(panel, units, readings)
    if options.places and units:
        console.print(peer_table(units, {row: median(readings[row]) for row in units}, peers))
    console.print(table(readings, rounds, real_size))
    console.print(f"Peak memory: {max(readings['memory']) / 1e9:.2f} GB.")
    print_notes(panel, describe_host(options.isa), serve_flags)
    return readings


def real_size_model() -> str:
    """The folder of a Qwen3-VL-2B with random weights, which is written on first use."""

    def write(folder: Path) -> None:
        Console(stderr=True, log_path=False, markup=False).log(f"Writing 4.3 GB to {folder}")
        from ..models.real_size import save_real_size_model  # imports torch

        save_real_size_model(folder)

    return str(built("models/qwen3-vl-2b-random", write))


def copied_share(text: str, passage: str) -> float:
    """The share of the text's words that follow the passage in order. Repetition counts once."""
    words = text.split()
    runs = difflib.SequenceMatcher(None, words, passage.split(), False).get_matching_blocks()
    return sum(run.size for run in runs if run.size >= MIN_COPIED_WORDS) / max(len(words), 1)


def longest_pause(times: list[float], start: float, stop: float) -> float:
    """The longest gap between two times that overlaps the period from start to stop."""
    return max(b - a for a, b in itertools.pairwise(times) if b > start and a < stop)


def _open(model: str, rows: set[str], with_others: bool) -> Checkpoint:
    if rows - TEXT_ROWS:
        require_photos()
    checkpoint = Checkpoint.open(model)
    text_only = is_native(checkpoint, EngineConfig()) and read_spec(checkpoint).vision is None
    if text_only and (with_others or rows - TEXT_ROWS):
        raise VergenceError(
            f"{model} takes no images. Add --only solo many copy --no-baseline, and no --peers."
        )
    checkpoint.fetch_weights()  # so that the start-up time leaves out the download
    return checkpoint


def _measure(
    server: LocalServer,
    panel: Panel,
    warm_ups: list[list[Json]],
    rows: list[str],
    rounds: int,
    readings: Readings,
) -> None:
    """Interleaves the server and the others, so that host noise affects all alike."""
    console = Console(stderr=True, log_path=False)
    for bodies in warm_ups:
        time_requests(server.base_url, bodies, REQUEST_TIMEOUT_S)
    with _watching_memory(server, readings["memory"]):
        for number in range(1, rounds + 1):
            inputs = Inputs.new()  # shared, so that the rows of a round use the same photo
            for row in rows:
                console.log(f"Round {number}: {row}")
                if row == "pause":
                    uvloop.run(_measure_pause(server.base_url, readings))
                    continue
                work = _measure_workload(server.base_url, row, inputs, readings)
                if row in BASELINE_ROWS:
                    panel.time(work)


def _measure_workload(base_url: str, row: str, inputs: Inputs, readings: Readings) -> Work:
    workload = WORKLOADS["solo" if row == BUSY else row]
    if workload.setup:
        seconds, _ = time_requests(base_url, [workload.setup(inputs)], REQUEST_TIMEOUT_S)
        readings[f"{row} setup"].append(seconds)
    bodies = workload.first_bodies(inputs.part(BUSY) if row == BUSY else inputs)
    with busy_loop() if row == BUSY else nullcontext():
        seconds, replies = time_requests(base_url, bodies, REQUEST_TIMEOUT_S)
    readings[row].append(_score(row, bodies, seconds))
    if row == "copy":
        readings["copied"].append(copied_share(replies[0].text, PASSAGE))
    return Work(row, bodies, sum(reply.usage.prompt_tokens or 0 for reply in replies))


def _add_peer_readings(
    panel: Panel, units: dict[str, str], readings: Readings
) -> dict[str, dict[str, float]]:
    """Adds those of the baseline and of each row's best peer. Returns every peer's medians."""
    scores: dict[str, Readings] = defaultdict(lambda: defaultdict(list))
    for name, results in panel.results.items():
        for work, timing in results:
            scores[name][work.row].append(_score(work.row, work.bodies, timing.seconds))
    medians = {name: {row: median(each[row]) for row in each} for name, each in scores.items()}
    for row, unit in units.items():
        if BASELINE in scores:
            readings[f"{row} baseline"] = scores[BASELINE][row]
        if best := best_peer(row, unit, medians):
            readings[f"{row} peer"] = scores[best][row]
    return medians


def _score(name: str, bodies: list[Json], seconds: float) -> float:
    if name in TEXT_ROWS:
        return sum(body["max_tokens"] for body in bodies) / seconds
    return len(bodies) / seconds if name == "crowd" else seconds


async def _measure_pause(base_url: str, readings: Readings) -> None:
    inputs, stream = Inputs.new(), Reply()
    photo = WORKLOADS["photo"].first_bodies(inputs)
    # No max_tokens, so that it outlasts the photo. With logprobs, every token gets a chunk.
    (essay,) = WORKLOADS["solo"].first_bodies(inputs)
    essay |= STREAMED | {"max_tokens": None, "logprobs": True}

    async def output_after(moment: float) -> None:
        while not stream.output_times or stream.output_times[-1] <= moment:
            if running.done():
                raise VergenceError(
                    f"The stream ended before the photo: {stream.failure or 'full'}"
                )
            await asyncio.sleep(POLL_INTERVAL_S)

    async with Client(base_url, REQUEST_TIMEOUT_S) as client:
        running = asyncio.create_task(client.ask(essay, stream))
        try:
            await output_after(0)
            seconds, (reply,) = await client.time_in_full(photo)
            await output_after(reply.ended_at)
        finally:
            running.cancel()
    readings["pause"].append(longest_pause(stream.output_times, reply.sent_at, reply.ended_at))
    readings["pause photo"].append(seconds)


@contextmanager
def _watching_memory(server: LocalServer, totals: list[float]) -> Iterator[None]:
    processes, done = server.processes().values(), threading.Event()

    def watch() -> None:
        while not done.is_set():
            with suppress(psutil.Error):  # if a process has died, a request will fail too
                totals.append(sum(process.memory_info().rss for process in processes))
            done.wait(MEMORY_INTERVAL_S)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
