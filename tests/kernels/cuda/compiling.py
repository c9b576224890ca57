"""Compiles the kernels that trials launch, for a GPU that is not here, and describes each in JSON.

Usage: compiling.py TARGET. It is a process of its own, since it replaces Triton's driver.
"""

import io
import json
import re
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from vergence.kernels.cuda import Chip, CudaOps
from vergence.kernels.cuda.samples import Scheme
from vergence.kernels.cuda.trials import (
    AttentionTrial,
    CacheTrial,
    LinearTrial,
    NormTrial,
    RotaryTrial,
    batches_for,
)
from vergence.kernels.formats import Numerics

CHIPS = {
    "sm_75": Chip(75, 68, 64 * 1024),
    "sm_80": Chip(80, 108, 99 * 1024),  # the least shared memory of any card that takes its tiles
    "sm_90": Chip(90, 132, 227 * 1024),
}


def trials(chip):
    """Sizes from published models, each with its dtype and whether its cache is int8."""
    usual = torch.bfloat16 if chip.capability >= 80 else torch.float16
    batches = batches_for(chip.family(usual))
    awq, w8a8 = Scheme(4, 128, zeros=True), Scheme(8, 3584, int8_activations=True)
    for trial in (
        NormTrial("rms", (28, 128)),
        RotaryTrial(16, 80),
        AttentionTrial(16, 16, 80),
        AttentionTrial(25, 25, 128, batches=((300, 300),)),
        CacheTrial(28, 4, 128),
        LinearTrial(6840, 1280, None, True, "gelu", True),
        LinearTrial(37888, 3584, awq, False, "silu", True, batches),
        LinearTrial(4608, 3584, w8a8, True, batches=batches),
    ):
        yield trial, usual, False
    yield CacheTrial(64, 8, 128), torch.float16, True
    yield LinearTrial(3584, 18944, Scheme(4, 32, order=True)), torch.float16, False
    yield LinearTrial(3584, 18944, Scheme(8, 128), batches=batches[-2:-1]), usual, False
    yield LinearTrial(3584, 18944, Scheme(4, 16), batches=batches[-2:]), usual, False
    yield LinearTrial(8192, 29568, Scheme(8, 29568, int8_activations=True)), usual, False
    if chip.capability == 75:  # float32 has the same tiles everywhere, and here the least room
        yield CacheTrial(28, 4, 128), torch.float32, False


def compile_instead_of_launching(chip, compiled):
    triton.knobs.compilation.always_compile = triton.knobs.nvidia.dump_ptxas_log = True
    target = GPUTarget("cuda", chip.capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )

    def launcher(function, grid):
        def compile_only(*arguments, **options):
            with redirect_stdout(io.StringIO()) as log:
                kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            if log.getvalue():  # only the first launch compiles
                compiled.append(describe(kernel, log.getvalue()))

        return compile_only

    JITFunction.__getitem__ = launcher


def describe(kernel, assembler_log):
    registers = int(re.search(r"Used (\d+) registers", assembler_log)[1])
    stack = int(re.search(r"(\d+) bytes spill stores", assembler_log)[1])
    return {
        "serialized": "instructions are serialized" in assembler_log,
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "stages": kernel.metadata.num_stages,
        "registers": registers,
        "spilled_bytes": stack,
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async", kernel.asm["ptx"])),
        "fetches_ahead": "cp.async" in kernel.asm["ptx"],
    }


def main(chip):
    compiled = []
    compile_instead_of_launching(chip, compiled)
    for trial, dtype, int8_kv in trials(chip):
        compiled.clear()
        numerics = Numerics.unquantized(str(dtype).removeprefix("torch.")).with_int8_kv(int8_kv)
        # These tensors have no values, so an op that read one on the host would raise.
        list(trial.run(CudaOps(numerics, torch.device("meta"), chip)))
        for kernel in compiled:
            print(json.dumps(kernel | {"trial": f"{trial} in {dtype}"}), flush=True)


if __name__ == "__main__":
    main(CHIPS[sys.argv[1]])
