"""Tuned CPU kernels: C in csrc/, called through cffi."""

from .native import Isa, LibraryUnavailableError, supported_isas
from .ops import CpuOps

__all__ = ["CpuOps", "Isa", "LibraryUnavailableError", "supported_isas"]
