"""Stands Triton's interpreter in for a GPU, in every process that calls `install` as it starts."""

import os
import sys
from types import SimpleNamespace
from typing import Any

WORKER_MODULE = "vergence.workers.main"
HOPPER = 90, 2, 227 * 1024  # as a GpuInfo, with few enough SMs to be quick


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def install() -> None:
    """The engine must be started with --device cpu."""
    if WORKER_MODULE in sys.orig_argv:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported
        _patch_language_once()
        _give_workers_the_kernels()
    elif is_interpreted() and not any(word.endswith(".child") for word in sys.orig_argv):
        _patch_language_once()


def _patch_language_once() -> None:
    """The interpreter spends most of its time patching triton.language again."""
    from triton.runtime import interpreter

    redefine, modules = interpreter._patch_lang, set()

    def redefine_once(fn: Any) -> Any:
        if fn.__module__ not in modules:
            modules.add(fn.__module__)
            redefine(fn)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = redefine_once


def _give_workers_the_kernels() -> None:
    """They also choose their number formats, and pad their steps, as on a GPU."""
    from unittest.mock import patch

    import torch
    from msgspec.structs import replace

    from ...kernels.checks.checked import with_fallback
    from ...kernels.cuda import CudaOps, GpuInfo
    from ...workers.hardware import buckets, devices

    choose_precision = devices.choose_precision

    def gpu_precision(config: Any, spec: Any) -> Any:
        return choose_precision(replace(config, device="cuda"), spec, has_bfloat16=False)

    def select_ops(numerics: Any, threads: int) -> Any:
        torch.set_num_threads(1)
        kernels = CudaOps(numerics, torch.device("cpu"), GpuInfo(*HOPPER))
        print("serving on", kernels.description, file=sys.stderr)
        return with_fallback(kernels, lambda: None, None)

    def recorded_shapes(cpu: Any, limits: Any) -> Any:
        return buckets.decode_shapes(limits) + buckets.mixed_shapes(limits, rank_weights=1)

    patch.multiple(devices, choose_precision=gpu_precision, select_ops=select_ops).start()
    patch.object(devices.Cpu, "recorded_shapes", recorded_shapes).start()
