"""The compiled library. The structs and numbers here mirror csrc/api.h."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import Structure, c_char_p, c_double, c_int, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal, get_args

import torch

Isa = Literal["avx512", "avx2", "portable"]  # fastest first

MAX_HEAD_DIM = 256
MIX_WIDTH = 64
OUTLIERS = 16
SURVEY_PARTS = 8
FLOAT_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
CACHE_TYPES = FLOAT_TYPES | {torch.int8: 3}
NORM_KINDS = {"rms": 1, "layer": 2}
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "quick_gelu": 4}


class Precision(IntEnum):
    F32 = 0
    I16 = 1
    I8 = 2


class Format(IntEnum):
    FLOATS = 0
    MIXED = 1
    CODES_8 = 2
    CODES_4 = 3


class Status(IntEnum):
    OK = 0
    OUT_OF_MEMORY = 1
    BAD_INDEX = 2


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Norm(Structure):
    _fields_ = _fields((c_int64, "kind"), (c_void_p, "weight bias"), (c_double, "eps"))


class Heads(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "token_stride head_stride"))


class Layer(Structure):
    _fields_ = _fields(
        (c_void_p, "groups scales bias order outliers"),
        (c_int64, "format precision inputs outputs panels activation gated group depth"),
    )


class Cache(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "type blocks heads dim"))


class Matrix(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "type rows inputs"))


class SurveyArgs(Structure):
    _fields_ = _fields((Matrix, "weight"), (c_void_p, "figures"), (c_int64, "depth"))


class PackArgs(Structure):
    _fields_ = _fields((Layer, "layer"), (Matrix, "weight"), (c_void_p, "bias"))


class PackCodesArgs(Structure):
    _fields_ = _fields((Layer, "layer"), (c_void_p, "codes zeros scales bias"))


class LinearArgs(Structure):
    _fields_ = _fields(
        (Layer, "layer"),
        (Norm, "norm"),
        (c_void_p, "x y"),
        (c_int64, "rows x_stride y_stride add_to_y"),
    )


class NormalizeArgs(Structure):
    _fields_ = _fields(
        (Norm, "norm"), (Heads, "x"), (c_void_p, "y"), (c_int64, "tokens heads width")
    )


class RotateArgs(Structure):
    _fields_ = _fields(
        (Heads, "x"), (c_void_p, "cos sin"), (c_int64, "tokens heads dim cos_stride sin_stride")
    )


class StoreArgs(Structure):
    _fields_ = _fields((RotateArgs, "q"), (Heads, "k v"), (Cache, "cache"), (c_void_p, "slots"))


class AttentionArgs(Structure):
    _fields_ = _fields(
        (Heads, "q k v"),
        (c_void_p, "y bounds"),
        (c_int64, "precision runs tokens heads kv_heads dim"),
    )


class PagedArgs(Structure):
    _fields_ = _fields(
        (Heads, "q"),
        (Cache, "cache"),
        (c_void_p, "y query_starts context_lengths table_rows tables"),
        (c_int64, "sequences tokens heads table_height table_width table_stride"),
    )


class ProbeArgs(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "precision bytes"))


class Call(Structure):
    _fields_ = _fields((c_int64, "op"), (c_void_p, "args"))


OPS: list[type[Structure]] = [
    SurveyArgs,
    PackArgs,
    PackCodesArgs,
    LinearArgs,
    NormalizeArgs,
    RotateArgs,
    StoreArgs,
    AttentionArgs,
    PagedArgs,
    ProbeArgs,
]


class LibraryUnavailableError(Exception):
    """The library was not built, or does not load."""


@cache
def _library() -> ctypes.CDLL:
    spec = find_spec("._library", __package__)
    if spec is None or spec.origin is None:
        raise LibraryUnavailableError("they were not compiled when Vergence was installed")
    try:
        library = ctypes.CDLL(spec.origin)  # which releases the GIL during calls
    except OSError as error:
        raise LibraryUnavailableError(str(error)) from error
    for function, arguments, result in [
        (library.vergence_kernels, [c_char_p], c_void_p),
        (library.vergence_open, [c_int], c_void_p),
        (library.vergence_close, [c_void_p], None),
        (library.vergence_run, [c_void_p, c_void_p, c_void_p, c_int64], c_int),
    ]:
        function.argtypes, function.restype = arguments, result
    return library


def supported_isas() -> list[Isa]:
    """The instruction sets that this processor has, fastest first."""
    return [isa for isa in get_args(Isa) if _library().vergence_kernels(isa.encode())]


class Program:
    """Kernel calls, each given as the struct of its arguments."""

    def __init__(self, steps: Sequence[Structure]) -> None:
        self._steps = steps  # which the calls point into
        calls = [(OPS.index(type(args)), ctypes.addressof(args)) for args in steps]
        self.calls = (Call * len(calls))(*calls)


class Machine:
    """One instruction set's kernels, and the threads that run them."""

    def __init__(self, isa: Isa, threads: int) -> None:
        self._kernels = _library().vergence_kernels(isa.encode())
        if not self._kernels:
            raise ValueError(f"This processor runs {', '.join(supported_isas())}, but not {isa}.")
        if threads < 1:
            raise ValueError(f"The kernels need at least one thread, not {threads}.")
        self.lanes, self.narrow_sums = (c_int64 * 2).from_address(self._kernels)
        self._pool = _library().vergence_open(threads)
        if not self._pool:
            raise MemoryError("There is no memory for the kernels' threads.")
        # At exit, a daemon thread may still be inside a kernel.
        weakref.finalize(self, _close, self._pool, os.getpid()).atexit = False

    def run(self, program: Program) -> None:
        status = _library().vergence_run(
            self._pool, self._kernels, program.calls, len(program.calls)
        )
        if status == Status.OUT_OF_MEMORY:
            raise MemoryError("There is no memory for a kernel's scratch space.")
        if status == Status.BAD_INDEX:
            raise IndexError("A slot, block, table row, length or bound is out of range.")


def _close(pool: int, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child has no threads to join
        _library().vergence_close(pool)
