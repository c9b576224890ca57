"""The sizes that the memory plan reads are those that the back ends allocate."""

import subprocess
import sys

import pytest
import torch

from vergence.kernels.cpu import CpuOps, native
from vergence.kernels.formats import BLOCK_SIZE, CPU_FLOAT32, CPU_INT4, CPU_INT8, Numerics
from vergence.kernels.ops import LinearSpec
from vergence.kernels.quantized import QuantizedWeight
from vergence.kernels.reference import ReferenceOps


def packed_bytes_per_weight(numerics, weight, role):
    layer = CpuOps(numerics, 1).pack_linear(LinearSpec(weight, None, role))
    return layer.memory.nbytes / (weight.shape[0] * weight.shape[1])


@pytest.mark.parametrize(
    "numerics", [CPU_FLOAT32, CPU_INT8, CPU_INT4], ids=["float32", "int8", "int4"]
)
@pytest.mark.parametrize("role", ["decoder", "head", "vision", "connector"])
def test_float_layers_take_the_bytes_of_their_format(numerics, role):
    actual = packed_bytes_per_weight(numerics, torch.randn(32, 4096), role)
    # The plan has one figure for rotated weights, and vision's longer groups need fewer scales.
    tolerance = 0.03 if role == "vision" else 0.002
    assert actual == pytest.approx(numerics.weights[role].bytes_per_weight, rel=tolerance)


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 128), (8, 4096)])
def test_quantized_layers_take_the_bytes_of_their_format(bits, group):
    codes = torch.zeros(32, 4096, dtype=torch.int8)
    weight = QuantizedWeight(bits, codes, torch.ones(32, 4096 // group))
    actual = packed_bytes_per_weight(CPU_INT8, weight, "decoder")
    assert actual == pytest.approx(CPU_INT8.codes_format(bits, group).bytes_per_weight, rel=0.005)


@pytest.mark.parametrize(("int8_kv", "head_bytes"), [(False, 256), (True, 132)])
def test_the_bytes_of_a_cached_head(int8_kv, head_bytes):
    numerics = Numerics.unquantized("bfloat16").with_int8_kv(int8_kv)
    assert numerics.kv_head_bytes(128) == head_bytes
    cache = ReferenceOps(numerics).allocate_cache(1, BLOCK_SIZE, 1, 128)
    assert cache.nbytes == 2 * BLOCK_SIZE * head_bytes


def test_the_c_kernels_have_the_same_block_size():
    assert native.api.BLOCK_SIZE == BLOCK_SIZE


def test_amx_has_room_to_unpack_the_longest_4_bit_group():
    groups = CPU_INT4.weights["decoder"].group, CPU_INT8.codes_format(4, 4096).group
    assert max(groups) <= native.api.MAX_4_BIT_GROUP


def test_the_formats_import_without_torch():
    code = "import sys, vergence.kernels.formats; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
