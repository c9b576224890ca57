"""Reads a rank's shard of a checkpoint's linear layer, float or quantized."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...engine.errors import StartupError
from ...engine.specs.quantization import SUPPORTED, QuantizationSpec
from ...kernels.cpu.allocators import HUGE_PAGE_BYTES, map_pages
from ...kernels.formats import Role
from ...kernels.quantized import Fp8Weight, QuantizedWeight
from .fp8 import dummy_fp8, read_fp8
from .unpack import READERS, Unpacked, is_quantized
from .weights import DummyWeights, Weights

# Sharding can split groups. Below this size, their scales would outweigh the float weights.
MIN_SPLIT_GROUP = 8

Matrix = Tensor | QuantizedWeight


def read_matrix(
    weights: Weights, shape: tuple[int, int], rows: range, columns: range, role: Role = "decoder"
) -> Matrix:
    """`shape` is [outputs, inputs]. The file is memory-mapped, so only this shard is read."""
    spec = weights.spec.quantization
    if spec and role in spec.roles and isinstance(weights, DummyWeights):
        return dummy_quantized_matrix(spec, rows, columns)
    if not is_quantized(weights):
        return weights.read("weight", *shape)[rows.start : rows.stop, columns.start : columns.stop]
    if spec is None:
        raise StartupError(
            f"{weights.describe()} is quantized, but no quantization_config says how. "
            f"Add it to config.json. Supported: {SUPPORTED}."
        )
    if spec.fp8:
        return read_fp8(weights, spec, shape, rows, columns)
    unpacked = READERS[spec.method](weights, spec, shape, rows, columns)
    return _with_equal_groups(weights, spec, unpacked, columns)


def as_served(weights: Weights, matrix: Matrix, role: Role) -> Matrix:
    """Applies --quantization fp8. The other formats are the back end's to apply."""
    if isinstance(matrix, Tensor) and weights.ops.numerics.weights[role].kind == "fp8":
        return Fp8Weight.quantize(matrix.to(weights.ops.device))
    return matrix


def dummy_quantized_matrix(spec: QuantizationSpec, rows: range, columns: range) -> QuantizedWeight:
    """Random codes, to measure a format's speed and size with no checkpoint."""
    if spec.fp8:
        return dummy_fp8(spec, rows, columns)
    generator, bound = torch.Generator().manual_seed(0), 1 << spec.bits - 1
    shape = (len(rows), len(columns))
    codes = torch.randint(1 - bound, bound, shape, generator=generator, dtype=torch.int8)
    groups = len(columns) // math.gcd(spec.group_size or 0, len(columns))
    scales = torch.full((len(rows), groups), len(columns) ** -0.5 / bound)
    zeros = None if spec.symmetric else torch.zeros_like(scales, dtype=torch.int8)
    return QuantizedWeight(spec.bits, codes, scales, zeros, None, spec.int8_activations)


def stack_matrices(weights: Weights, parts: list[Matrix]) -> Matrix:
    """Fuses layers that have the same input, such as q, k and v, by stacking their outputs."""
    floats = [part for part in parts if isinstance(part, Tensor)]
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    if not quantized:
        return _stack_floats(floats)
    first = quantized[0]
    if floats and isinstance(first, Fp8Weight):  # the quantizer was told to ignore some of them
        return torch.cat([x.float() if isinstance(x, Tensor) else x.dequantize() for x in parts])
    if floats or not all(_same_groups(first, part) for part in quantized):
        raise StartupError(
            f"{weights.describe()} holds layers that share an input but are not quantized alike, "
            "so they cannot run as one. Quantize q, k and v together, and gate with up."
        )
    if len(quantized) == 1:
        return first
    zeros = [
        torch.zeros_like(part.scales, dtype=torch.int8) if part.zeros is None else part.zeros
        for part in quantized
    ]
    return replace(
        first,
        codes=torch.cat([part.codes for part in quantized]),
        scales=torch.cat([part.scales for part in quantized]),
        zeros=torch.cat(zeros) if any(part.zeros is not None for part in quantized) else None,
    )


def scale_matrix(matrix: Matrix, scale: float) -> Matrix:
    if scale == 1:
        return matrix
    if isinstance(matrix, Tensor):
        return matrix * scale
    return replace(matrix, scales=matrix.scales * scale)


def _stack_floats(parts: list[Tensor]) -> Tensor:
    """Most of a copy's cost is in page faults, so it is made on huge pages, or not at all."""
    first, size = parts[0], sum(part.nbytes for part in parts)
    if len(parts) == 1:
        return first.contiguous()
    if size < HUGE_PAGE_BYTES or any(not x.is_cpu or x.dtype != first.dtype for x in parts):
        return torch.cat(parts)
    stacked = torch.frombuffer(map_pages(size, huge=True), dtype=first.dtype)
    return torch.cat(parts, out=stacked.view(-1, first.shape[1]))


def _with_equal_groups(
    layer: Weights, spec: QuantizationSpec, unpacked: Unpacked, columns: range
) -> QuantizedWeight:
    """Sorts the columns by group, and splits the groups until all are of one size."""
    codes, scales, zeros, groups = unpacked
    if groups is None:
        groups = torch.arange(columns.start, columns.stop) // (spec.group_size or columns.stop)
    elif groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise StartupError(f"{layer.describe()} names a group that it lacks. Download it again.")
    else:
        groups = groups[columns.start : columns.stop].long()
    order = None
    if (groups.diff() < 0).any():
        groups, order = groups.sort(stable=True)
        codes = codes.gather(1, order.expand_as(codes))
    sizes = groups.unique_consecutive(return_counts=True)[1].tolist()
    size = math.gcd(*sizes)
    if size < min(MIN_SPLIT_GROUP, max(sizes)):
        cause = "scattered (act-order)" if order is not None else "cut too finely"
        raise StartupError(
            f"Cannot take inputs {columns.start} to {columns.stop} of {layer.describe()}: its "
            f"quantization groups are {cause}. Lower --tensor-parallel-size, to 1 for act-order."
        )
    kept = groups[::size]
    zeros = zeros[:, kept].contiguous() if zeros is not None and zeros.any() else None
    codes, scales = codes.contiguous(), scales[:, kept].float().contiguous()
    return QuantizedWeight(spec.bits, codes, scales, zeros, order, spec.int8_activations)


def _same_groups(a: QuantizedWeight, b: QuantizedWeight) -> bool:
    if a.order is None or b.order is None:
        return a.order is b.order and a.group == b.group
    return torch.equal(a.order, b.order) and a.group == b.group
