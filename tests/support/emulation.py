"""Runs the C kernels of instruction sets that the host lacks, behind the usual `CpuOps`.

Arm's are cross-compiled and run under qemu-user. AMX's run on a C model of its instructions.
"""

import ast
import ctypes
import fcntl
import os
import platform
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
from cffi import FFI

from support.prerequisites import require
from vergence.kernels.cpu import native, supported_isas

ROOT = Path(__file__).parents[2]
SOURCES, HARNESS = ROOT / "kernels/cpu/csrc", ROOT / "tests/kernels/emulated"
ARM_COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# The oldest of qemu's processors that has each, so that a later instruction would fault.
ARM_CPUS = {"neon": "neoverse-n1", "i8mm": "max"}
EMULATED = ["amx", *ARM_CPUS] if platform.machine() == "x86_64" else []
PAGE = 4096
READY, WANTED, CHANGED, DONE = range(4)


def build(target, compiler, *arguments):
    """With the flags of setup.py, once for all of pytest's processes."""
    statements = ast.parse((ROOT / "setup.py").read_text()).body
    flags = next(each.value for each in statements if ast.unparse(each).startswith("FLAGS = "))
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            command = [compiler, *ast.literal_eval(flags), "-Wall", "-Werror", f"-I{SOURCES}"]
            subprocess.run([*command, *arguments, "-lm", "-o", target], check=True, timeout=500)
    return target


class AmxModel:
    def __init__(self, folder):
        self.vector_isa = "avx512" if "avx512" in supported_isas() else "portable"
        source = f'-DVECTOR_SOURCE="isa_{self.vector_isa}.c"'
        sources = HARNESS / "amx_model.c", SOURCES / "pool.c"
        path = build(folder / "amx.so", "gcc", "-shared", "-fPIC", source, *sources)
        ffi = FFI()
        ffi.cdef("extern void *modelled_kernels; extern int64_t modelled_products;")
        self._library = ffi.dlopen(str(path))
        self.kernels = native.ffi.cast("Kernels *", self._library.modelled_kernels)

    @property
    def products(self):
        return self._library.modelled_products

    def close(self):
        pass


class ArmGuest:
    narrow_sums = False

    def __init__(self, folder, isa, cpu=None):
        require(shutil.which(ARM_COMPILER) and shutil.which(QEMU), f"{ARM_COMPILER} and {QEMU}")
        names = "api.c", "pool.c", *(f"isa_{each}.c" for each in ARM_CPUS)
        sources = HARNESS / "guest.c", *(SOURCES / name for name in names)
        path = build(folder / "guest", ARM_COMPILER, "-static", "-Wl,--wrap=memset", *sources)
        # setarch moves qemu's own memory away from the addresses that this process uses.
        command = ["setarch", "-RL", QEMU, "-cpu", cpu or ARM_CPUS[isa], path, isa]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._memory = os.open("/proc/self/mem", os.O_RDONLY)  # where a bad address only raises
        _, self.lanes = self._receive()
        self.kernels = self if self.lanes else None

    def run(self, calls, count):
        self._send(struct.pack("qq", int(native.ffi.cast("intptr_t", calls)), count))
        while (message := self._receive())[0] != DONE:
            kind, address = message
            if kind == WANTED:
                self._send(os.pread(self._memory, PAGE, address))
                continue
            # Only the bytes that changed, since Python's own objects share the page.
            old, new = np.frombuffer(self._process.stdout.read(2 * PAGE), np.uint8).reshape(2, -1)
            page = np.ctypeslib.as_array((ctypes.c_uint8 * PAGE).from_address(address))
            np.copyto(page, new, where=old != new)
        return message[1]

    def close(self):
        os.close(self._memory)
        self._process.communicate(timeout=30)

    def _send(self, data):
        self._process.stdin.write(data)
        self._process.stdin.flush()

    def _receive(self):
        return struct.unpack("qq", self._process.stdout.read(16))


class LibraryWith:
    """The compiled library, with one more instruction set."""

    def __init__(self, isa, emulator):
        self._library, self._isa, self._emulator = native._library(), isa.encode(), emulator
        self.vergence_open = self._library.vergence_open
        self.vergence_close = self._library.vergence_close

    def vergence_kernels(self, isa):
        return self._emulator.kernels if isa == self._isa else self._library.vergence_kernels(isa)

    def vergence_run(self, pool, kernels, calls, count):
        if isinstance(kernels, ArmGuest):
            return kernels.run(calls, count)
        return self._library.vergence_run(pool, kernels, calls, count)


def emulate(isa, folder, monkeypatch):
    emulator = AmxModel(folder) if isa == "amx" else ArmGuest(folder, isa)
    library = LibraryWith(isa, emulator)
    monkeypatch.setattr(native, "_library", lambda: library)
    return emulator
