"""Triton reads TRITON_INTERPRET once, so whatever is interpreted runs in a process of its own."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.photos import ask, noise
from support.reference import answer_of, assert_greedy_equal, reference_for
from support.tiny_families import PUBLISHED
from vergence.frontend import AsyncEngine, SamplingParams

pytest.importorskip("triton")

INTERPRETER = Path(__file__).with_name("interpreter")
GPU_CHECK = Path(__file__).parents[3] / "bench" / "gpu_check.py"


def python(*arguments, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def interpreted(*arguments):
    result = python(*arguments, TRITON_INTERPRET="1", PYTHONPATH=str(INTERPRETER))
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_the_kernels_and_their_fallback():
    report = interpreted("-m", "pytest", "-q", *sorted(INTERPRETER.glob("check_*.py")))
    summary = report.splitlines()[-1]
    assert " passed" in summary
    assert "skipped" not in summary


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "smolvlm",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("qwen3_5_moe", "gemma4_moe")),
    ],
)
async def test_the_engine_on_the_kernels_equals_transformers(
    name, tiny_vlm, tmp_path, monkeypatch, capfd
):
    folder = tiny_vlm if name == "smolvlm" else PUBLISHED[name](tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(INTERPRETER))
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5)
    cases = [("What is this?", [noise(2, (90, 30))]), ("Two cats on the table", [])]
    options = {"dtype": "float32", "max_num_batched_tokens": 48, "stall_timeout": 300}
    async with AsyncEngine(folder, **options) as engine:
        answers = [answer_of(engine, ask(text, *images), params) for text, images in cases]
        answers = await asyncio.gather(*answers)
    log = capfd.readouterr().err
    assert "serving on Triton for sm_90" in log
    assert "FAILED ITS CHECK" not in log
    reference = reference_for(folder)
    for case, answer in zip(cases, answers, strict=True):
        expected = reference.logprobs(reference.inputs(*case), answer.token_ids)
        assert_greedy_equal(answer, expected, 1e-4)


def gpu_check(tmp_path, *arguments, script=GPU_CHECK):
    result = python(script, "--interpret", "--json", tmp_path / "out.json", *arguments)
    return result, json.loads((tmp_path / "out.json").read_text())


@pytest.mark.slow
@pytest.mark.all_cores
def test_gpu_check_on_the_interpreter(tmp_path):
    result, summary = gpu_check(tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = {(part["name"], row["name"]): row for part in summary["parts"] for row in part["rows"]}
    assert rows["answers qwen2_vl", "qwen2_vl auto: logprobs equal transformers', after a restart"]
    assert rows["speed", "decode attention, 2 x 32, int8"]["of_bandwidth"] > 0
    assert rows["traffic fp8", "Photos"]["times_transformers"] > 0


@pytest.mark.slow
def test_gpu_check_fails_if_a_kernel_falls_back(tmp_path):
    """In a bare copy, whose sampler is broken. The answers are still right."""
    for name in ("bench", "engine", "frontend", "kernels", "workers"):
        shutil.copytree(GPU_CHECK.parents[1] / name, tmp_path / name)
    sampler = tmp_path / "kernels/cuda/sampler.py"
    sampler.write_text(sampler.read_text().replace("top_p * mass", "mass"))
    script = tmp_path / "bench/gpu_check.py"
    result, summary = gpu_check(tmp_path, "--only", "answers internvl", script=script)
    assert result.returncode == 1
    (failure,) = summary["parts"][0]["failures"]
    assert "SampleTrial" in failure


@pytest.mark.slow
def test_gpu_check_fails_if_a_part_cannot_finish(tmp_path):
    result, summary = gpu_check(tmp_path, "--only", "speed", "--deadline", "0")
    assert (result.returncode, summary["passed"]) == (1, False)
    assert "speed: did not finish" in result.stdout


@pytest.mark.slow
def test_gpu_check_says_when_there_is_no_gpu():
    result = python("-m", "vergence.bench.gpu_check")
    assert (result.returncode, result.stdout) == (2, "")
    assert "no NVIDIA GPU" in result.stderr
