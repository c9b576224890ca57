"""Turns the dtype and quantization options into number formats, for each kind of device."""

from dataclasses import replace
from typing import NamedTuple

from ...kernels.formats import CPU_FLOAT32, CPU_INT4, CPU_INT8, Numerics, WeightFormat
from ..config import EngineConfig
from ..errors import StartupError
from ..protocol import Device
from ..specs import ModelSpec

# See Device.step_flops.
STEP_FLOPS_PER_CORE = 1e11
STEP_FLOPS_PER_GPU = 1e13


class Precision(NamedTuple):
    numerics: Numerics
    checkpoint_format: str = ""  # the name of the checkpoint's own quantization, if it has any

    @property
    def name(self) -> str:
        weights = self.numerics.weights["decoder"]
        dtype = self.numerics.dtype
        own = {"float": dtype, "fp8": f"fp8 with {dtype}"}.get(weights.kind, f"int{weights.bits}")
        return f"{self.checkpoint_format} with {own}" if self.checkpoint_format else own


def choose_precision(config: EngineConfig, spec: ModelSpec, has_bfloat16: bool = True) -> Precision:
    on_gpu = config.device == "cuda"
    numerics = _gpu_numerics(config, spec, has_bfloat16) if on_gpu else _cpu_numerics(config, spec)
    if numerics.dtype == "float16" and spec.decoder.overflows_float16:
        raise StartupError("This model overflows float16. Use --dtype bfloat16 or float32.")
    numerics = numerics.with_int8_kv(config.kv_cache_dtype == "int8" or config.quant_policy == 8)
    return Precision(numerics, spec.quantization.name if spec.quantization else "")


def _gpu_numerics(config: EngineConfig, spec: ModelSpec, has_bfloat16: bool) -> Numerics:
    if config.quantization == "int8":
        raise StartupError("--quantization int8 is for CPUs. Use a w8a8 checkpoint on a GPU.")
    if config.quantization == "int4":
        raise StartupError("--quantization int4 is for CPUs. Use an AWQ checkpoint on a GPU.")
    if config.dtype == "bfloat16" and not has_bfloat16:
        raise StartupError("This GPU has no bfloat16. Use --dtype float16.")
    default = "bfloat16" if has_bfloat16 and spec.stored_dtype != "float16" else "float16"
    if spec.decoder.overflows_float16:
        default = "bfloat16" if has_bfloat16 else "float32"
    numerics = Numerics.unquantized(default if config.dtype == "auto" else config.dtype)
    if not _quantizes_to_fp8(config, spec):
        return numerics
    fp8 = WeightFormat("fp8", 8, spec.decoder.width)
    return replace(numerics, weights=numerics.weights | {"decoder": fp8})


def _cpu_numerics(config: EngineConfig, spec: ModelSpec) -> Numerics:
    dtype, quantization = config.dtype, config.quantization
    if quantization == "int4" and spec.hf:
        raise StartupError(
            "--quantization int4 needs a native family: on transformers' code, its rounding would "
            "hide a fault from the check at start-up. Leave it out, for int8."
        )
    eight_bits = quantization == "int8" or _quantizes_to_fp8(config, spec)  # a CPU has no FP8
    asked = CPU_INT4 if quantization == "int4" else CPU_INT8 if eight_bits else None
    if dtype == "auto":
        return asked or (CPU_FLOAT32 if quantization == "none" else CPU_INT8)
    if dtype == "float32":
        return asked or CPU_FLOAT32
    if asked:
        raise StartupError(
            f"--quantization {quantization} computes in float32. Leave out --dtype {dtype}."
        )
    return Numerics.unquantized(dtype)


def _quantizes_to_fp8(config: EngineConfig, spec: ModelSpec) -> bool:
    """For an FP8 checkpoint, the flag only names its format."""
    return config.quantization == "fp8" and spec.quantization is None


def describe_cpu(precision: Precision, cores: int, free_bytes: int, kernels: str = "") -> Device:
    name, flops = f"CPU ({cores} threads)", cores * STEP_FLOPS_PER_CORE
    return _describe(precision, name, kernels, free_bytes, flops, is_gpu=False)


def describe_gpu(precision: Precision, name: str, free_bytes: int, kernels: str = "") -> Device:
    return _describe(precision, name, kernels, free_bytes, STEP_FLOPS_PER_GPU, is_gpu=True)


def _describe(
    precision: Precision, name: str, kernels: str, free_bytes: int, flops: float, is_gpu: bool
) -> Device:
    return Device(
        name=name,
        is_gpu=is_gpu,
        precision=precision.name,
        numerics=precision.numerics,
        kernels=kernels,
        free_bytes=free_bytes,
        step_flops=flops,
    )
