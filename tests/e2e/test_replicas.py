"""Replicas behind one port take over each other's streams."""

import asyncio
import random
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support.faults.sitecustomize import RAISES, RUNS_OUT_OF_MEMORY
from support.photos import ask, noise
from support.prerequisites import require
from support.reference import answer_of
from support.replicas import FLAGS, check_streams_move
from support.serving import CHAT, http, wait_for, with_faults
from vergence.bench.server import LocalServer
from vergence.frontend import AsyncEngine, SamplingParams


@pytest.mark.usefixtures("in_process")
async def test_repeated_images_find_their_cache_and_all_replicas_work(tiny_vlm):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    images, rng = [noise(n, (64, 64)) for n in range(12)], random.Random(0)

    async def client(number):
        for turn in range(10):
            text = {"role": "system", "content": f"Turn {turn} of {number}"}  # so no prefix hit
            await answer_of(engine, [text, *ask("What?", rng.choice(images))], params)

    async with AsyncEngine(tiny_vlm, data_parallel_size=3) as engine:
        await engine.batch([("What?", image) for image in images], params)
        first = engine.stats.encoded_items
        await asyncio.gather(*map(client, range(12)))
        again, reused = engine.stats.encoded_items - first, engine.stats.reused_items
        assert reused >= 0.9 * (again + reused) >= 0.9 * 10 * first
        assert all(core.stats.decode_tokens for core in engine.monitor.activity.cores)


@pytest.fixture(scope="module")
def replicated(tiny_vlm, faults):
    with LocalServer(tiny_vlm, *FLAGS, "--stall-timeout", "4", env=with_faults(faults)) as server:
        yield server


@pytest.mark.slow
@pytest.mark.usefixtures("fault_environment")
@pytest.mark.parametrize(
    ("name", "fault"), [("core 0", signal.SIGKILL), ("worker 1", signal.SIGSTOP)]
)
def test_streams_move_from_a_replica_that_dies_or_stalls(replicated, name, fault):
    check_streams_move(replicated, lambda: replicated.processes()[name].send_signal(fault))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [RUNS_OUT_OF_MEMORY, RAISES], ids=["in prefill", "in decode"])
def test_a_poisonous_request_takes_down_one_replica_only(replicated, seed):
    body = {"messages": ask("Hi"), "max_tokens": 8, "ignore_eos": True, "seed": seed}
    before = replicated.processes()
    with http(replicated) as web:
        assert web.post(CHAT, json=body).json()["error"]["code"] == "engine_crashed"
        assert before["worker 0"].is_running() != before["worker 1"].is_running()
        wait_for(lambda: web.get("/health").raise_for_status().json()["ready_replicas"] == 2)
        metrics = web.get("/metrics").text.splitlines()
    assert [line[-3:] for line in metrics if line.startswith("vergence:replica_up")] == ["1.0"] * 2
    recipe = (Path(__file__).parents[2] / "docs/replicas.md").read_text()
    assert {*re.findall(r"vergence:\w+", recipe)} < {line.partition("{")[0] for line in metrics}


@pytest.mark.slow
@pytest.mark.all_cores
@pytest.mark.usefixtures("fault_environment")
def test_streams_move_from_a_ray_host_that_dies_or_is_cut_off(isolated_python, tiny_vlm):
    require(shutil.which("ip"), "iproute2")
    command = [*isolated_python, "-m", "support.replicas", tiny_vlm]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=580)
