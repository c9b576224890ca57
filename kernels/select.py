"""Chooses the back end on a CPU."""

import logging
from typing import Any

import torch

from .checks.cpu import fastest_checked_isa
from .cpu import CpuOps, LibraryUnavailableError
from .formats import Numerics
from .ops import Ops
from .reference import ReferenceOps

logger = logging.getLogger("vergence")


def select_ops(numerics: Numerics, threads: int) -> Ops[Any, Any]:
    """The C kernels, or else the reference, whose own `numerics` say what it really runs."""
    if numerics.c_kernels:
        # PyTorch's threads spin after each of its ops, on the cores that the kernels need.
        torch.set_num_threads(1)
        try:
            return CpuOps(numerics, threads, fastest_checked_isa(numerics))
        except LibraryUnavailableError as error:
            logger.warning(
                "The CPU kernels are unavailable (%s), so Vergence runs on plain PyTorch, several "
                "times slower. Install a C compiler (gcc or clang), then reinstall Vergence with "
                "pip's --force-reinstall --no-deps --no-cache-dir.",
                error,
            )
    torch.set_num_threads(threads)
    return ReferenceOps(numerics)
