"""Calls the compiled library. cffi reads its structs, enums and constants from csrc/api.h."""

import os
import re
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from cffi import FFI

Isa = Literal["amx", "avx512", "avx_vnni", "avx2", "i8mm", "neon", "portable"]  # fastest first
CData = Any  # a C struct or pointer
Call = tuple[int, CData]  # an op, and a pointer that owns its arguments
MAX_ISA_VARIABLE = "VERGENCE_MAX_CPU_ISA"

ffi: Any = FFI()
ffi.cdef(re.sub(r"(?m)^#.*", "", Path(__file__).with_name("csrc").joinpath("api.h").read_text()))
# The header's constants. cffi gives them as attributes of any library, so they need none of ours.
api = ffi.dlopen(None)

DATA_TYPES = {
    torch.float32: api.FLOAT32,
    torch.float16: api.FLOAT16,
    torch.bfloat16: api.BFLOAT16,
    torch.int8: api.INT8,
}
_VOID_POINTER = ffi.typeof("void *")


class LibraryUnavailableError(Exception):
    """The library was not built, or does not load."""


class UnknownIsaError(ValueError):
    """The environment names no instruction set."""


@cache
def _library() -> Any:
    spec = find_spec("._library", __package__)
    if spec is None or spec.origin is None:
        raise LibraryUnavailableError("they were not compiled when Vergence was installed")
    try:
        return ffi.dlopen(spec.origin)  # cffi releases the GIL during calls
    except OSError as error:
        raise LibraryUnavailableError(str(error)) from error


def supported_isas() -> list[Isa]:
    """The instruction sets that this processor has and the environment allows, fastest first."""
    names = get_args(Isa)
    best = os.environ.get(MAX_ISA_VARIABLE, "").strip().lower() or names[0]
    if best not in names:
        raise UnknownIsaError(f"{MAX_ISA_VARIABLE} is {best!r}. Use one of {', '.join(names)}.")
    return [isa for isa in names[names.index(best) :] if _library().vergence_kernels(isa.encode())]


def pointer(address: int) -> CData:
    """It does not keep the memory alive."""
    return ffi.cast(_VOID_POINTER, address)


def struct(name: str, **fields: object) -> CData:
    """Fields that are left out are zero. A nested struct may be given as a dict."""
    return ffi.new(f"{name} *", fields)[0]


def call(op: int, **arguments: object) -> Call:
    """A kernel call, not yet run. The arguments are the fields of the op's struct."""
    return op, ffi.new(_argument_type(op), arguments)


@cache
def _argument_type(op: int) -> Any:
    name = ffi.typeof("Op").elements[op]
    return ffi.typeof(f"{name.title().replace('_', '')}Args *")


class Program:
    """Kernel calls that run in order, without returning to Python in between."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = ffi.new("Call[]", calls)
        self._arguments = calls  # the array points to them


class Launcher:
    """Runs programs on one instruction set's kernels, with a thread pool of its own."""

    def __init__(self, isa: Isa, threads: int) -> None:
        self._kernels = _library().vergence_kernels(isa.encode())
        if not self._kernels:
            raise ValueError(f"This processor runs {', '.join(supported_isas())}, but not {isa}.")
        if threads < 1:
            raise ValueError(f"The kernels need at least one thread, not {threads}.")
        self.isa = isa
        self.lanes: int = self._kernels.lanes
        self.narrow_sums = bool(self._kernels.narrow_sums)
        self._pool = _library().vergence_open(threads)
        if not self._pool:
            raise MemoryError("There is no memory for the kernels' threads.")
        # Not closed at exit, when a daemon thread may still be inside a kernel.
        # The function is looked up now, since a collection may start while cffi holds its lock.
        close = _library().vergence_close
        weakref.finalize(self, _close, close, self._pool, os.getpid()).atexit = False

    def run(self, program: Program) -> None:
        status = _library().vergence_run(
            self._pool, self._kernels, program.calls, len(program.calls)
        )
        if status == api.OUT_OF_MEMORY:
            raise MemoryError("There is no memory for a kernel's scratch space.")
        if status == api.BAD_INDEX:
            raise IndexError("A slot, block, table row, length or bound is out of range.")


def _close(close: Callable[[CData], None], pool: CData, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child has no threads to join
        close(pool)
