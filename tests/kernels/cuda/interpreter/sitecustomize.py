"""Runs this process's Triton kernels on the interpreter, and gives those kernels to its workers."""

import os
import sys
from types import SimpleNamespace


def speed_up_interpreter():
    """Patches triton.language once. The interpreter spends most of its time repatching it."""
    from triton.runtime import interpreter

    redefine, modules = interpreter._patch_lang, set()

    def redefine_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            redefine(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = redefine_once


def give_workers_the_kernels():
    import torch

    from vergence.kernels import select
    from vergence.kernels.checks.checked import with_fallback
    from vergence.kernels.cuda import CudaOps, GpuInfo
    from vergence.kernels.formats import Numerics

    def select_ops(numerics, threads):
        torch.set_num_threads(1)
        numerics = Numerics.unquantized(numerics.dtype)
        kernels = CudaOps(numerics, torch.device("cpu"), GpuInfo(90, 2, 227 * 1024))
        print("serving on", kernels.description, file=sys.stderr)
        return with_fallback(kernels, lambda: None, None)

    select.select_ops = select_ops


if (is_worker := "vergence.workers.main" in sys.orig_argv) or "TRITON_INTERPRET" in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"
    speed_up_interpreter()
    if is_worker:
        give_workers_the_kernels()
