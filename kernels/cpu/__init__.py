"""Tuned CPU kernels: C in csrc/, called through cffi."""

from .native import Isa, LibraryUnavailableError, UnknownIsaError, supported_isas
from .ops import CpuOps

__all__ = ["CpuOps", "Isa", "LibraryUnavailableError", "UnknownIsaError", "supported_isas"]
