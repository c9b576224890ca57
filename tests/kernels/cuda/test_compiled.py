"""Compiles the kernels with their real launch arguments, and inspects the result."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from vergence.kernels.cuda.rounding import magic_number_ptx

CACHE = Path(__file__).parents[3] / "build" / "triton-cache"  # kept between runs
SHARED_BYTES = {"sm_75": 64 * 1024, "sm_80": 99 * 1024, "sm_90": 227 * 1024}
MATMULS = {"_attention", "_prefill", "_decode", "_matmul"}
OTHERS = {"_prepare", "_rope", "_rope_and_cache", "_merge", "_activate", "_dequantize"}


@pytest.fixture(scope="module")
def compilers(tmp_path_factory):
    """One process for each target, side by side, and the file that it writes."""
    folder, script = tmp_path_factory.mktemp("triton"), Path(__file__).with_name("compiling.py")
    started = {}
    for target in SHARED_BYTES:
        with (folder / target).open("w") as report:
            command = [sys.executable, script, target, CACHE / target]
            started[target] = subprocess.Popen(command, stdout=report)
    yield {target: (process, folder / target) for target, process in started.items()}
    for process in started.values():
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.parametrize("target", SHARED_BYTES)
def test_every_kernel_compiles_without_spills_and_fits_shared_memory(compilers, target):
    process, report = compilers[target]
    assert process.wait() == 0
    kernels = [json.loads(line) for line in report.read_text().splitlines()]
    assert {kernel["name"] for kernel in kernels} == MATMULS | OTHERS
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_BYTES[target], kernel
        assert kernel["spilled_bytes"] == 0, kernel
        assert not kernel["serialized"], kernel
        if target != "sm_75" and kernel["name"] in MATMULS:
            assert kernel["tensor_cores"], kernel
            assert kernel["async_copies"] or kernel["stages"] == 1, kernel


def run_ptx(text, words):
    """Evaluates a shift and a three-input truth table, on int16 words packed in pairs."""
    pattern = r"shr\.b32 t, \$1, (\d+); lop3\.b32 \$0, t, (\d+), (\d+), (\w+);"
    shift, b, c, table = (int(number, 0) for number in re.search(pattern, text).groups())
    a, result = (words.view(torch.int32).long() & 0xFFFFFFFF) >> shift, 0
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result.int().view(torch.int16)


@pytest.mark.parametrize(
    ("shift", "mask", "base"),
    [(0, 15, 0x4300), (12, 15, 0x4500), (4, 15, 0x6400), (8, 255, 0x6400), (0, 255, 0x6480)],
)
def test_the_inline_assembly_equals_the_interpreter_s_version(shift, mask, base):
    words = torch.randperm(2**16).short()
    assert torch.equal(
        run_ptx(magic_number_ptx(shift, mask, base), words), words >> shift & mask ^ base
    )
