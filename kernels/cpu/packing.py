"""Chooses the layout of each linear layer, and copies its weights into it."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import CODES_GROUP_BYTES, MAX_C_CODES_GROUP, Numerics, WeightFormat
from ..ops import LinearSpec
from ..quantized import QuantizedWeight
from . import checks, native
from .memory import Bytes, Slabs
from .native import Format, Machine, Precision, Program
from .outliers import find_outliers

# Layers that keep their outliers in float, if they have enough inputs for that to cost little.
OUTLIER_ROLES = ("decoder", "head")
LEAST_INPUTS_FOR_OUTLIERS = 256
# Inputs in a cache line. A group is made of whole lines.
INT8_LINE, INT16_LINE = 64, 32
C_FORMATS = {
    ("float", 32): Format.FLOATS,
    ("rotated", 8): Format.MIXED,
    ("codes", 8): Format.CODES_8,
    ("codes", 4): Format.CODES_4,
}
GROUP_BYTES = {"float": 0, "rotated": 2, "codes": CODES_GROUP_BYTES}  # beside a group's weights


@dataclass(frozen=True, slots=True)
class PackedLayer:
    layout: native.Layer
    memory: Bytes
    indices: Tensor | None  # of inputs, which the layout points to


class Packer:
    def __init__(self, machine: Machine, numerics: Numerics) -> None:
        self._machine = machine
        self._numerics = numerics
        self._slabs = Slabs()

    def pack(self, spec: LinearSpec) -> PackedLayer:
        rows, inputs = spec.weight.shape
        if not rows or not inputs or (spec.gated and (rows % 2 or spec.activation is None)):
            raise ValueError("A layer needs weights; a gated one, two halves and an activation.")
        bias = None if spec.bias is None else spec.bias.float().contiguous()
        bias_source = None if bias is None else checks.floats("bias", bias, rows)
        if isinstance(spec.weight, QuantizedWeight):
            return self._pack_codes(spec, spec.weight, bias_source)
        return self._pack_floats(spec, spec.weight, bias_source)

    def _pack_floats(self, spec: LinearSpec, weight: Tensor, bias: int | None) -> PackedLayer:
        weight = (weight if weight.dtype in native.FLOAT_TYPES else weight.float()).contiguous()
        source = checks.address("weight", weight, weight.dtype, None, None)
        matrix = native.Matrix(source, native.FLOAT_TYPES[weight.dtype], *weight.shape)
        depth, outliers = _round_up(matrix.inputs, native.MIX_WIDTH), None
        stored = self._numerics.weights[spec.role]
        if stored.kind == "rotated":
            # Only vision can spare the bit that narrow sums cost.
            wide = self._machine.narrow_sums and spec.role != "vision"
            precision = Precision.I16 if wide else Precision.I8
            group = _largest_divisor(depth, native.MIX_WIDTH, stored.group)
            if spec.role in OUTLIER_ROLES and matrix.inputs >= LEAST_INPUTS_FOR_OUTLIERS:
                outliers = find_outliers(self._machine, matrix, depth)
        else:
            precision, group = Precision.F32, native.MIX_WIDTH
        layout, memory = self._allocate(
            spec, replace(stored, group=group), precision, depth, outliers
        )
        self._machine.run(Program([native.PackArgs(layout, matrix, bias)]))
        return PackedLayer(layout, memory, outliers)

    def _pack_codes(
        self, spec: LinearSpec, weight: QuantizedWeight, bias: int | None
    ) -> PackedLayer:
        padded = _round_up(weight.group, INT8_LINE if weight.group > INT16_LINE else INT16_LINE)
        codes, order = _pad_groups(weight, padded)
        rows, depth = codes.shape
        # Activations get a scale for each group too, so a long one is cut up.
        group = (
            padded if padded < INT8_LINE else _largest_divisor(padded, INT8_LINE, MAX_C_CODES_GROUP)
        )
        zeros = (
            torch.zeros_like(weight.scales, dtype=torch.int8)
            if weight.zeros is None
            else weight.zeros
        )
        scales, zeros = (
            x.repeat_interleave(padded // group, 1).contiguous() for x in (weight.scales, zeros)
        )

        stored = WeightFormat("codes", weight.bits, group)
        # Narrow sums hold the products of 4-bit codes, but not of bytes.
        wide = group < INT8_LINE or (self._machine.narrow_sums and weight.bits == 8)
        integers = Precision.I16 if wide else Precision.I8
        precision = integers if self._numerics.integer_matmul else Precision.F32
        layout, memory = self._allocate(spec, stored, precision, depth)
        layout.order = None if order is None else order.data_ptr()
        args = native.PackCodesArgs(
            layout,
            checks.address("codes", codes, torch.int8, rows, depth),
            checks.address("zeros", zeros, torch.int8, rows, depth // group),
            checks.floats("scales", scales, rows, depth // group),
            bias,
        )
        self._machine.run(Program([args]))
        return PackedLayer(layout, memory, order)

    def _allocate(
        self,
        spec: LinearSpec,
        stored: WeightFormat,
        precision: Precision,
        depth: int,
        outliers: Tensor | None = None,
    ) -> tuple[native.Layer, Bytes]:
        rows, inputs = spec.weight.shape
        panel_width = 2 * self._machine.lanes
        columns = _round_up(rows, panel_width)
        column_bytes = depth * stored.bits // 8 + depth // stored.group * GROUP_BYTES[stored.kind]
        column_bytes += 0 if outliers is None else 2 * len(outliers)
        memory = self._slabs.take(columns * (8 + column_bytes))
        start = memory.ctypes.data
        layout = native.Layer(
            scales=start,
            bias=start + 4 * columns,
            groups=start + 8 * columns,
            outliers=None if outliers is None else outliers.data_ptr(),
            format=C_FORMATS[stored.kind, stored.bits],
            precision=precision,
            inputs=inputs,
            outputs=rows // 2 if spec.gated else rows,
            panels=columns // panel_width,
            activation=native.ACTIVATIONS[spec.activation],
            gated=spec.gated,
            group=stored.group,
            depth=depth,
        )
        return layout, memory


def _pad_groups(weight: QuantizedWeight, size: int) -> tuple[Tensor, Tensor | None]:
    """The codes with each group padded to `size`, and the input at each place: -1 for none."""
    codes, order, inputs = weight.codes, weight.order, weight.shape[1]
    if inputs % weight.scales.shape[1]:
        raise ValueError(f"{weight.scales.shape[1]} groups do not divide {inputs} inputs.")
    if order is not None and not torch.equal(order.sort().values, torch.arange(inputs)):
        raise ValueError(f"The order must name each of the {inputs} inputs once.")
    if size > weight.group:
        order = torch.arange(inputs) if order is None else order
        groups = (x.unflatten(-1, (-1, weight.group)) for x in (codes, order))
        codes, order = (F.pad(x, (0, size - weight.group), value=-1).flatten(-2) for x in groups)
    return codes.contiguous(), None if order is None else order.int().contiguous()


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit


def _largest_divisor(count: int, unit: int, limit: int) -> int:
    return next(size for size in range(limit, 0, -unit) if count % size == 0)
