"""Names the host's processor, and limits the instructions that a child process uses."""

import platform
from contextlib import suppress
from pathlib import Path

from ..engine.errors import VergenceError
from ..engine.sizing.host import usable_cores

# Each library reads its variable as it loads, so these work only on a new process.
ISA_LIMITS = {
    "avx2": {
        "VERGENCE_MAX_CPU_ISA": "avx2",
        "ATEN_CPU_CAPABILITY": "avx2",  # torch's own kernels
        "ONEDNN_MAX_CPU_ISA": "AVX2",  # in torch, vLLM and OpenVINO; it excludes AVX-VNNI
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "OV_CPU_MAX_ISA": "AVX2",
        "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",  # torch.compile builds for the host otherwise
    }
}
# By their flags in /proc/cpuinfo, the best first.
INSTRUCTION_SETS = {
    "amx_int8": "AMX",
    "avx512_bf16": "AVX-512 with VNNI and bf16",
    "avx512_vnni": "AVX-512 with VNNI",
    "avx512f": "AVX-512",
    "avx_vnni": "AVX2 with VNNI",
    "avx2": "AVX2",
    "i8mm": "NEON with i8mm",
    "asimd": "NEON",
}
BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}
INT8_DOT_FLAGS = {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp"}


def isa_environment(isa: str | None) -> dict[str, str]:
    if isa is None:
        return {}
    if isa not in _flags():
        raise VergenceError(f"This processor has no {INSTRUCTION_SETS[isa]}. Leave out --isa.")
    return ISA_LIMITS[isa]


def has_bfloat16(isa: str | None) -> bool:
    return isa is None and bool(_flags() & BFLOAT16_FLAGS)


def has_int8_dot_product(isa: str | None) -> bool:
    return isa is None and bool(_flags() & INT8_DOT_FLAGS)


def describe_host(isa: str | None) -> str:
    info, flags = _cpu_info(), _flags()
    name = info.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in info:  # a cloud's name for its processor may leave out the generation
        name += f" (family {info['cpu family']}, model {info.get('model')})"
    best = next((each for flag, each in INSTRUCTION_SETS.items() if flag in flags), None)
    instructions = f"limited to {INSTRUCTION_SETS[isa]}" if isa else best or platform.machine()
    return f"{name}, {usable_cores()} core(s), {instructions}"


def _flags() -> set[str]:
    info = _cpu_info()
    return set((info.get("flags") or info.get("Features", "")).split())


def _cpu_info() -> dict[str, str]:
    """Of the first CPU. Empty where there is no /proc."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    return {}
