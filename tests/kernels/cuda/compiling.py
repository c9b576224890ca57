"""Compiles the kernels that trials launch, for a GPU that is not here, and describes each in JSON.

Usage: compiling.py TARGET CACHE_FOLDER. It is its own process, as it replaces Triton's driver.
"""

import io
import json
import re
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from vergence.kernels.checks.random_inputs import Scheme
from vergence.kernels.checks.trials import (
    AttentionTrial,
    CacheTrial,
    DeltaNetTrial,
    ExpertsTrial,
    GateTrial,
    LinearTrial,
    LoraTrial,
    NormTrial,
    RotaryTrial,
    SampleTrial,
)
from vergence.kernels.cuda import CudaOps, GpuInfo
from vergence.kernels.cuda.matmul import batch_sizes_for
from vergence.kernels.formats import Numerics
from vergence.kernels.lora import Segment
from vergence.kernels.ops import Mask

LOG_NAME = "ptxas.log"
GPUS = {
    "sm_75": GpuInfo(75, 68, 64 * 1024),
    "sm_80": GpuInfo(80, 108, 99 * 1024),  # the least shared memory of any GPU with these tiles
    "sm_86": GpuInfo(86, 82, 99 * 1024),
    "sm_89": GpuInfo(89, 128, 99 * 1024),
    "sm_90": GpuInfo(90, 132, 227 * 1024),
}


def trials(gpu):
    """Sizes from published models, each with its dtype and whether its cache is int8."""
    usual = torch.bfloat16 if gpu.capability >= 80 else torch.float16
    batches = batch_sizes_for(gpu.arch(usual))
    awq, w8a8 = Scheme(4, 128, zeros=True), Scheme(8, 3584, int8_activations=True)
    fp8, fp8_blocks = (Scheme(8, group, fp8=True, fp8_activations=True) for group in (3584, 128))
    yield LinearTrial(4608, 3584, fp8, True, batches=batches), usual, False
    yield LinearTrial(3584, 18944, fp8_blocks, batches=batches), usual, False
    yield CacheTrial(9, 3, 64), usual, False
    yield CacheTrial(28, 4, 128), usual, True
    if gpu.capability in (86, 89):  # their other kernels have sm_80's tiles
        return
    for trial in (
        SampleTrial(152_064),
        NormTrial("rms", (28, 128)),
        RotaryTrial(16, 80),
        AttentionTrial(16, 16, 80),
        AttentionTrial(25, 25, 128, batches=((300, 300),)),
        CacheTrial(28, 4, 128),
        CacheTrial(16, 8, 256, mask=Mask(1024, two_way=True)),
        CacheTrial(16, 2, 512),
        DeltaNetTrial(16, 32, 128, 128, 4),
        ExpertsTrial(2048, 768, 8),
        ExpertsTrial(2048, 768, 8, schemes=(awq, awq)),
        LoraTrial(3584, 4608, 16, (Segment(0, 3584, 0), Segment(4096, 4608, 1))),
        GateTrial(4096, 4096, "sigmoid"),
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
    if gpu.capability == 75:  # float32 has the same tiles everywhere, and here the least room
        yield CacheTrial(28, 4, 128), torch.float32, False


def compile_instead_of_launching(gpu, compiled):
    triton.knobs.nvidia.dump_ptxas_log = True
    seen = set()
    target = GPUTarget("cuda", gpu.capability, 32)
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
            # ptxas does not run for a cached kernel, so its log is cached alongside.
            saved = Path(kernel.metadata_group[f"{kernel.name}.json"]).with_name(LOG_NAME)
            if log.getvalue():
                saved.write_text(log.getvalue())
            if kernel.hash not in seen:
                seen.add(kernel.hash)
                compiled.append(describe(kernel, saved.read_text()))

        return compile_only

    JITFunction.__getitem__ = launcher


def describe(kernel, ptxas_log):
    registers = int(re.search(r"Used (\d+) registers", ptxas_log)[1])
    stack = int(re.search(r"(\d+) bytes spill stores", ptxas_log)[1])
    return {
        "serialized": "instructions are serialized" in ptxas_log,
        "name": kernel.name,
        "triton": triton.__version__,
        "shared_bytes": kernel.metadata.shared,
        "stages": kernel.metadata.num_stages,
        "registers": registers,
        "spilled_bytes": stack,
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async", kernel.asm["ptx"])),
        "async_copies": "cp.async" in kernel.asm["ptx"],
        "fp8_tensor_cores": bool(re.search(r"mma\S*e4m3\.e4m3", kernel.asm["ptx"])),
        "load_bytes": access_widths("ld", kernel.asm["ptx"]),
        "store_bytes": access_widths("st", kernel.asm["ptx"]),
    }


def access_widths(instruction, ptx):
    """The sizes of its accesses to global memory."""
    found = re.findall(rf"\b{instruction}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return sorted({int(lanes or 1) * int(bits) // 8 for lanes, bits in found})


def main(gpu, cache):
    triton.knobs.cache.dir = cache
    for entry in Path(cache).glob("*"):
        if not (entry / LOG_NAME).exists():  # left by an interrupted run
            shutil.rmtree(entry)
    compiled = []
    compile_instead_of_launching(gpu, compiled)
    for trial, dtype, int8_kv in trials(gpu):
        compiled.clear()
        numerics = Numerics.unquantized(str(dtype).removeprefix("torch.")).with_int8_kv(int8_kv)
        # These tensors have no values, so an op that read one on the host would raise.
        list(trial.run(CudaOps(numerics, torch.device("meta"), gpu)))
        for kernel in compiled:
            print(json.dumps(kernel | {"trial": f"{trial} in {dtype}"}), flush=True)


if __name__ == "__main__":
    main(GPUS[sys.argv[1]], sys.argv[2])
