"""What the memory plan and the kernels share: number formats, their sizes, and a few names.

The plan runs in processes that never import torch, so this uses only the standard library.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

FloatDtype = Literal["float32", "bfloat16", "float16"]
KvDtype = Literal[FloatDtype, "int8"]
# Where a linear layer sits, which decides how much quantization error it tolerates.
# A gate is a narrow layer that steers others: a router, or a delta net's decays.
Role = Literal["decoder", "head", "vision", "connector", "gate"]
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]
Gate = Literal["identity", "sigmoid", "silu", "gelu_tanh"]

DTYPE_BYTES: dict[KvDtype, int] = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}
BLOCK_SIZE = 16  # tokens in a KV block
KV_SCALE_BYTES = 4  # an int8 KV cache has a float32 scale for each head of each token
CODES_GROUP_BYTES = 4  # a group's scale and zero point
FP8_BLOCK = 128  # inputs that share a scale in an FP8 layer, unless a whole row does
# By bits, for each weight at usual widths: the groups' scales, and each row's scale, bias and
# outlier weights.
ROTATED_OVERHEAD_BYTES = {8: 0.04, 4: 0.025}
MAX_HEAD_DIM = 512
# The C kernels quantize activations by the same groups as the weights, so they split longer ones.
MAX_C_CODES_GROUP = 128


@dataclass(frozen=True)
class WeightFormat:
    """How a back end stores the weights of a linear layer. The kinds are:

    float: unquantized.
    codes: a quantized checkpoint's own integers, scales and zero points.
    fp8: e4m3 codes and their scales, from the checkpoint or rounded from floats as they load.
    rotated: float weights that are Hadamard-rotated and rounded to integers as they load.
    """

    kind: Literal["float", "codes", "fp8", "rotated"]
    bits: int
    group: int = 1  # the most inputs that share a scale

    @property
    def bytes_per_weight(self) -> float:
        match self.kind:
            case "float":
                return self.bits / 8
            case "codes" | "fp8":
                return self.bits / 8 + CODES_GROUP_BYTES / self.group
            case "rotated":
                return self.bits / 8 + ROTATED_OVERHEAD_BYTES[self.bits]


@dataclass(frozen=True, kw_only=True)
class Numerics:
    """Every choice of number format that a back end is built with."""

    dtype: FloatDtype  # of activations
    kv_dtype: KvDtype
    weights: dict[Role, WeightFormat]  # for the layers that the checkpoint stores as floats
    c_kernels: bool = False  # whether the C kernels run it; only they read the next two
    integer_matmul: bool = False  # a checkpoint's quantized layers get quantized activations
    int16_vision_attention: bool = False

    @classmethod
    def unquantized(cls, dtype: FloatDtype) -> Self:
        """Weights, activations and the KV cache all in one dtype, on PyTorch or on a GPU."""
        floats = WeightFormat("float", 8 * DTYPE_BYTES[dtype])
        return cls(dtype=dtype, kv_dtype=dtype, weights=dict.fromkeys(get_args(Role), floats))

    def with_int8_kv(self, enabled: bool = True) -> Self:
        return replace(self, kv_dtype="int8") if enabled else self

    def for_cache(self, allow_int8: bool) -> Self:
        """The formats of one layer's KV cache, which may stay in 16 bits among int8 ones."""
        if allow_int8 or self.kv_dtype != "int8":
            return self
        return replace(self, kv_dtype="float16" if self.c_kernels else self.dtype)

    def codes_format(self, bits: int, group: int) -> WeightFormat:
        """For the layers that the checkpoint has quantized already."""
        longest = MAX_C_CODES_GROUP if self.c_kernels else group
        return WeightFormat("codes", bits, min(group, longest))

    def fp8_format(self, role: Role, group: int) -> WeightFormat:
        """For a checkpoint's FP8 layers, which the C kernels load as if they were floats."""
        return self.weights[role] if self.c_kernels else WeightFormat("fp8", 8, group)

    @property
    def is_exact(self) -> bool:
        return replace(self, c_kernels=False) == FLOAT32

    @property
    def activation_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    def kv_head_bytes(self, head_dim: int) -> int:
        """For one head's key, or its value, of one token."""
        scale = KV_SCALE_BYTES if self.kv_dtype == "int8" else 0
        return head_dim * DTYPE_BYTES[self.kv_dtype] + scale


FLOAT32 = Numerics.unquantized("float32")
# The two modes of the C kernels: the exact one, and the default on a CPU.
CPU_FLOAT32 = replace(FLOAT32, c_kernels=True)
CPU_INT8 = Numerics(
    dtype="float32",
    kv_dtype="float16",
    weights={
        "decoder": WeightFormat("rotated", 8, 64),
        "head": WeightFormat("rotated", 8, 64),
        "vision": WeightFormat("rotated", 8, 256),
        "connector": WeightFormat("float", 32),
        "gate": WeightFormat("float", 32),
    },
    c_kernels=True,
    integer_matmul=True,
    int16_vision_attention=True,
)
# The encoder is bound by arithmetic, so fewer bits would cost accuracy and gain no speed.
CPU_INT4 = replace(
    CPU_INT8, weights=CPU_INT8.weights | {"decoder": WeightFormat("rotated", 4, MAX_C_CODES_GROUP)}
)
