"""Tensor parallelism, on CPU ranks with Gloo, gives the same answers as one rank."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

from support.parallel import FLAGS, answer, check_against_one_rank, one_rank_answer
from support.photos import ask
from support.reference import answer_of, assert_greedy_equal, downloaded, reference_for
from support.tiny import SMOLVLM, save_tiny_text_model
from vergence.bench.server import LocalServer
from vergence.frontend import AsyncEngine, SamplingParams


async def test_more_ranks_than_kv_heads_with_biases_and_odd_sizes(tmp_path):
    sizes = {"intermediate_size": 167, "vocab_size": 311, "tie_word_embeddings": True}
    folder = save_tiny_text_model(tmp_path, attention_bias=True, mlp_bias=True, **sizes)
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=5)
    async with AsyncEngine(folder, dtype="float32", tensor_parallel_size=3) as engine:
        found = await answer_of(engine, ask("What is a cat?"), params)
        titles = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
        assert "vergence: worker 2" in map(str.strip, titles)
    reference = reference_for(folder)
    expected = reference.logprobs(reference.inputs("What is a cat?"), found.token_ids)
    assert_greedy_equal(found, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("fault_environment")
@pytest.mark.all_cores
def test_local_workers_recover_from_a_failed_rank(tiny_vlm):
    check_against_one_rank(tiny_vlm, lambda server, name: server.processes()[name])


@pytest.mark.slow
@pytest.mark.usefixtures("fault_environment")
@pytest.mark.all_cores
def test_ray_workers_recover_from_a_failed_rank(isolated_python, tiny_vlm):
    command = [*isolated_python, "-m", "support.parallel", tiny_vlm]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=580)


@pytest.mark.slow
@pytest.mark.regression
def test_without_a_ray_cluster_the_workers_are_local(isolated_python, tiny_llm, tmp_path):
    command = [*isolated_python, "-Pm", "vergence.frontend.cli", "chat", tiny_llm, "--prompt", "Hi"]
    command += ["--max-model-len", "48", "--distributed-executor-backend", "ray"]
    env = os.environ | {"RAY_TMPDIR": str(tmp_path)}  # where `ray start` would leave its address
    env.pop("RAY_ADDRESS", None)
    result = subprocess.run(command, env=env, input="", capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    assert "all workers run on this host" in result.stderr


@pytest.mark.slow
def test_smolvlm_on_real_weights():
    """Its three KV heads do not divide between two ranks."""
    folder, flags = downloaded(SMOLVLM), ["--mm-processor-kwargs", "longest_edge=512"]
    expected = one_rank_answer(folder, *flags)
    with LocalServer(folder, *FLAGS, *flags, "-tp", "2") as server:
        assert answer(server) == expected
        assert "worker 1" in server.processes()
