"""What the dtype and quantization options come to on each kind of device."""

from typing import NamedTuple

from ..config import EngineConfig
from ..errors import StartupError
from ..protocol import Device
from ..specs import ModelSpec

INT8_WEIGHT_BYTES = 1.04  # with its share of the scales
FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
STEP_FLOPS_PER_CORE = 1e11
STEP_FLOPS_PER_GPU = 1e13


class Precision(NamedTuple):
    dtype: str  # of activations
    int8: bool  # whether float weights are quantized as they load
    int8_kv: bool = False
    checkpoint_format: str = ""  # of the layers that were quantized already

    @property
    def name(self) -> str:
        own = "int8" if self.int8 else self.dtype
        return f"{self.checkpoint_format} with {own}" if self.checkpoint_format else own


def choose_precision(config: EngineConfig, spec: ModelSpec, has_bfloat16: bool = True) -> Precision:
    int8_kv = config.kv_cache_dtype == "int8" or config.quant_policy == 8
    stored = spec.quantization.name if spec.quantization else ""
    if config.device == "cuda":
        if config.quantization == "int8":
            raise StartupError("--quantization int8 is for CPUs. Use a w8a8 checkpoint on a GPU.")
        if config.dtype == "bfloat16" and not has_bfloat16:
            raise StartupError("This GPU has no bfloat16. Use --dtype float16.")
        usual = "bfloat16" if has_bfloat16 and spec.stored_dtype != "float16" else "float16"
        return Precision(usual if config.dtype == "auto" else config.dtype, False, int8_kv, stored)
    dtype = "float32" if config.dtype == "auto" else config.dtype
    if config.quantization == "int8" and dtype != "float32":
        raise StartupError(f"--quantization int8 computes in float32. Leave out --dtype {dtype}.")
    automatic = config.quantization != "none" and config.dtype == "auto"
    return Precision(dtype, automatic or config.quantization == "int8", int8_kv, stored)


def describe_cpu(precision: Precision, cores: int, free_bytes: int, kernels: str = "") -> Device:
    name, flops = f"CPU ({cores} threads)", cores * STEP_FLOPS_PER_CORE
    return _describe(precision, name, kernels, free_bytes, flops, is_gpu=False)


def describe_gpu(precision: Precision, name: str, free_bytes: int, kernels: str = "") -> Device:
    return _describe(precision, name, kernels, free_bytes, STEP_FLOPS_PER_GPU, is_gpu=True)


def _describe(
    precision: Precision, name: str, kernels: str, free_bytes: int, flops: float, is_gpu: bool
) -> Device:
    float_bytes = FLOAT_BYTES[precision.dtype]
    return Device(
        name=name,
        is_gpu=is_gpu,
        precision=precision.name,
        kernels=kernels,
        free_bytes=free_bytes,
        step_flops=flops,
        weight_bytes=INT8_WEIGHT_BYTES if precision.int8 else float_bytes,
        activation_bytes=float_bytes,
        kv_bytes=1 if precision.int8_kv else 2 if precision.int8 else float_bytes,
    )
