"""Reads a shard of an FP8 layer, whose scales are for the tensor, for each output or by block."""

import torch
from torch import Tensor

from ...engine.specs.quantization import QuantizationSpec
from ...kernels.formats import FP8_BLOCK
from ...kernels.quantized import FP8_MAX, Fp8Weight
from .weights import Weights

# Calibrated scales for the inputs. The kernels find each token's own, which never clips.
STATIC_INPUT_SCALES = ("input_scale", "activation_scale")


def read_fp8(
    layer: Weights, spec: QuantizationSpec, shape: tuple[int, int], rows: range, columns: range
) -> Fp8Weight:
    codes = layer.read("weight", *shape, dtype=torch.float8_e4m3fn)
    for name in STATIC_INPUT_SCALES:
        layer.skip(name)
    outputs, inputs = shape
    grid = -(-outputs // spec.block_rows), _blocks(spec, range(inputs)).stop
    blocks = _blocks(spec, columns)
    scales = _read_scales(layer, grid)[torch.tensor(rows) // spec.block_rows]
    return _shard(
        spec,
        codes[rows.start : rows.stop, columns.start : columns.stop],
        scales[:, blocks.start : blocks.stop].contiguous(),
        columns,
    )


def dummy_fp8(spec: QuantizationSpec, rows: range, columns: range) -> Fp8Weight:
    generator, shape = torch.Generator().manual_seed(0), (len(rows), len(columns))
    codes = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    codes &= 0xFE  # 0x7F and 0xFF are NaN
    scales = torch.full((len(rows), len(_blocks(spec, columns))), len(columns) ** -0.5 / FP8_MAX)
    return _shard(spec, codes.view(torch.float8_e4m3fn), scales, columns)


def _read_scales(layer: Weights, grid: tuple[int, int]) -> Tensor:
    # Despite its name, weight_scale_inv multiplies the codes just as weight_scale does.
    name = "weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale"
    powers_of_two = layer.dtype_of(name) == torch.float8_e8m0fnu
    stored = layer.shape_of(name)
    if stored is None or stored not in ((), (1,), (1, 1)) or grid[1] > 1:
        stored = grid
    scales = layer.read(name, *stored, dtype=torch.float8_e8m0fnu if powers_of_two else None)
    return scales.float().expand(grid)


def _blocks(spec: QuantizationSpec, columns: range) -> range:
    """The columns of scales that these inputs use."""
    size = spec.group_size or columns.stop
    return range(columns.start // size, -(-columns.stop // size))


def _shard(spec: QuantizationSpec, codes: Tensor, scales: Tensor, columns: range) -> Fp8Weight:
    offset = columns.start % FP8_BLOCK if scales.shape[1] > 1 else 0
    return Fp8Weight(
        codes=codes, scales=scales, offset=offset, fp8_activations=spec.fp8_activations
    )
