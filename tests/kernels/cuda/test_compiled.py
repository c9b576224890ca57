"""Compiles the kernels with their real launch arguments, and inspects the result."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from support.prerequisites import require
from vergence.kernels.cuda.rounding import fp8_decoding_factor, fp8_fields_ptx, magic_number_ptx

CACHE = Path(__file__).parents[3] / "build" / "triton-cache"  # kept between runs
OLDEST_TRITON = Path(sys.prefix, "oldest-triton")  # `make test-all` installs it
SHARED_KIB = {"sm_75": 64, "sm_80": 99, "sm_86": 99, "sm_89": 99, "sm_90": 227}
MATMULS = {"_attention", "_prefill", "_decode", "_matmul", "_multiply", "_shrink", "_expand"}
STREAMING = {"_prepare", "_rope", "_rope_and_cache", "_activate", "_dequantize"}
OTHERS = {"_merge", "_sample", "_advance", "_remember", "_gate"}


def compile_for(target, oldest):
    require(OLDEST_TRITON.is_dir() or not oldest, "the oldest supported Triton: `make test-all`")
    script, cache = Path(__file__).with_name("compiling.py"), CACHE / f"{target}-{oldest}"
    environment = os.environ | ({"PYTHONPATH": str(OLDEST_TRITON)} if oldest else {})
    report = subprocess.check_output([sys.executable, script, target, cache], env=environment)
    return [json.loads(line) for line in report.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "oldest"),
    [
        *((target, False) for target in SHARED_KIB),
        ("sm_75", True),
        ("sm_80", True),
        ("sm_90", True),
    ],
)
def test_every_kernel_compiles_without_spills_and_fits_shared_memory(target, oldest):
    kernels, names = compile_for(target, oldest), MATMULS | STREAMING | OTHERS
    if target not in ("sm_86", "sm_89"):
        assert {kernel["name"] for kernel in kernels} == names
    for kernel in kernels:
        assert kernel["triton"].startswith("3.6") or not oldest
        assert kernel["shared_bytes"] <= 1024 * SHARED_KIB[target], kernel
        assert kernel["spilled_bytes"] == 0, kernel
        assert not kernel["serialized"], kernel
        if target != "sm_75" and kernel["name"] in MATMULS:
            assert kernel["tensor_cores"], kernel
            assert kernel["async_copies"] or kernel["stages"] == 1, kernel
        if kernel["name"] in STREAMING:  # at an MLP width of 3,420 too
            assert 16 in kernel["load_bytes"], kernel
            assert max(kernel["store_bytes"]) >= 8, kernel
        if kernel["name"] == "_matmul" and "fp8=True" in kernel["trial"]:
            assert kernel["fp8_tensor_cores"] == (target in ("sm_89", "sm_90")), kernel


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


@pytest.mark.parametrize("shift", [0, 8])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_inline_assembly_decodes_fp8(shift, dtype):
    text = fp8_fields_ptx(shift, 1 if dtype == torch.float16 else 4)
    pattern = r"shl\.b32 t, \$1, (\d+); and\.b32 s, t, (\d+); shr\.b32 t, t, (\d+); "
    pattern += r"lop3\.b32 \$0, t, (\d+), s, 0xea;"  # (a & b) | c
    left, signs, right, fields = map(int, re.search(pattern, text).groups())
    words = torch.randperm(2**16).short()
    moved = words.view(torch.int32).long() << left & 0xFFFFFFFF
    decoded = (moved >> right & fields | moved & signs).int().view(dtype).double()
    expected = (words >> shift).to(torch.uint8).view(torch.float8_e4m3fn).double()
    numbers = expected.isfinite()
    assert torch.equal(decoded[numbers] * fp8_decoding_factor(dtype), expected[numbers])
