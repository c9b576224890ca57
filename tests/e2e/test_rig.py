"""The in-process rig answers as real processes do, and leaves the test's process as it was."""

import asyncio
import gc
import logging
import os
import shutil
import signal
import threading
import warnings

import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from support.photos import ask, noise
from support.reference import answer_of
from support.rig import ThreadChild, children_as_threads, run_command, thread_server
from support.serving import CHAT, http
from vergence.frontend import AsyncEngine, SamplingParams, StartupError

COMMON = {"max_tokens": 20, "logprobs": 3, "seed": 1}
REQUESTS = [
    (ask("What is this?", noise(1), noise(2)), SamplingParams(temperature=0, **COMMON)),
    (ask("Tell a story."), SamplingParams(temperature=1, **COMMON)),
    (ask("A cat?", noise(3)), SamplingParams(guided_choice=["yes", "no"], **COMMON)),
]


@pytest.fixture(autouse=True)
def unfrozen_heap():
    """So that a `gc.freeze` in an earlier test cannot hide one in the rig."""
    gc.unfreeze()


async def answers(engine):
    found = [await answer_of(engine, *request) for request in REQUESTS]
    return [(each.text, each.token_ids, each.logprobs, each.usage) for each in found]


def child_threads():
    return {thread.name for thread in threading.enumerate() if isinstance(thread, ThreadChild)}


def process_state():
    return (
        gc.get_freeze_count(),
        gc.get_threshold(),
        list(warnings.filters),
        Image.MAX_IMAGE_PIXELS,
        torch.is_grad_enabled(),
        torch.get_num_threads(),
        dict(os.environ),
        logging.getLogger("vergence").level,
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    )


async def test_two_engines_at_once_answer_as_real_processes_do(tiny_vlm):
    async with AsyncEngine(tiny_vlm) as engine:
        assert not child_threads()
        expected = await answers(engine)

    before, processes = process_state(), set(psutil.Process().children())
    with children_as_threads():
        async with AsyncEngine(tiny_vlm) as first, AsyncEngine(tiny_vlm) as second:
            assert child_threads() >= {"core", "worker 0", "decoder 0"}
            assert set(psutil.Process().children()) <= processes
            assert await asyncio.gather(answers(first), answers(second)) == [expected, expected]
    assert not child_threads()
    assert process_state() == before


def test_a_command_leaves_this_process_as_it_was(tiny_llm):
    before = process_state()
    with thread_server(tiny_llm) as server, http(server) as web:
        assert web.post(CHAT, json={"messages": ask("Hi"), "max_tokens": 1}).status_code == 200
    assert run_command("serve", tiny_llm, "--port", 0, "--kv-cache-gb", 9000) == 1
    assert not child_threads()
    assert process_state() == before


@pytest.mark.usefixtures("in_process")
async def test_a_startup_error_in_the_worker_reaches_the_caller(tiny_llm, tmp_path):
    weights = shutil.copytree(tiny_llm, tmp_path / "model") / "model.safetensors"
    tensors = load_file(f"{tiny_llm}/model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, weights)
    with pytest.raises(StartupError, match=r"lacks the tensor model\.norm\.weight") as refusal:
        await AsyncEngine(weights.parent).start()
    assert "did not start" not in str(refusal.value)  # which is how a crash is reported
    assert not child_threads()


@pytest.mark.usefixtures("in_process")
async def test_tensor_parallelism_is_refused(tiny_llm):
    with pytest.raises(StartupError, match="needs real processes"):
        await AsyncEngine(tiny_llm, tensor_parallel_size=2).start()
    assert not child_threads()
