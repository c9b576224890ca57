"""Chooses the layout of each linear layer, and copies its weights into it."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import CODES_GROUP_BYTES, MAX_C_CODES_GROUP, Numerics, WeightFormat
from ..ops import ExpertsSpec, LinearSpec
from ..quantized import Fp8Weight, QuantizedWeight
from . import native, operands
from .allocators import Bytes, WeightSlabs
from .native import CData, Launcher, Program, api, call, ffi, pointer
from .outliers import find_outliers

# Layers that keep their outlier channels in float, if they are wide enough for that to be cheap.
OUTLIER_ROLES = ("decoder", "head")
MIN_INPUTS_FOR_OUTLIERS = 256
# Inputs in a cache line. A group is made of whole lines.
INT8_LINE, INT16_LINE = 64, 32
READABLE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
C_FORMATS = {
    ("float", 32): api.FLOATS,
    ("rotated", 8): api.ROTATED_8,
    ("rotated", 4): api.ROTATED_4,
    ("codes", 8): api.CODES_8,
    ("codes", 4): api.CODES_4,
}
GROUP_BYTES = {"float": 0, "rotated": 2, "codes": CODES_GROUP_BYTES}  # of scales, for each group


@dataclass(frozen=True, slots=True)
class PackedLayer:
    layout: CData  # api.h's Layer
    memory: Bytes
    indices: Tensor | None  # the layout's `order` or `outliers`, which must stay alive


@dataclass(frozen=True, slots=True)
class PackedExperts:
    gate_up: CData  # an array of api.h's Layer
    down: CData
    top_k: int
    layers: list[PackedLayer]  # which own the memory


class Packer:
    def __init__(self, launcher: Launcher, numerics: Numerics) -> None:
        self._launcher = launcher
        self._numerics = numerics
        self._slabs = WeightSlabs()

    def pack(self, spec: LinearSpec) -> PackedLayer:
        rows, inputs = spec.weight.shape
        if not rows or not inputs or (spec.gated and (rows % 2 or spec.activation is None)):
            raise ValueError("A layer needs weights; a gated one, two halves and an activation.")
        bias = None if spec.bias is None else spec.bias.float().contiguous()
        bias_source = ffi.NULL if bias is None else operands.floats("bias", bias, rows)
        if isinstance(spec.weight, Fp8Weight):  # no CPU multiplies in FP8
            return self._pack_floats(spec, spec.weight.dequantize(), bias_source)
        if isinstance(spec.weight, QuantizedWeight):
            return self._pack_codes(spec, spec.weight, bias_source)
        return self._pack_floats(spec, spec.weight, bias_source)

    def pack_experts(self, spec: ExpertsSpec) -> PackedExperts:
        hidden, width = spec.gate_up[0].weight.shape
        shapes = {
            (a.weight.shape, a.gated, b.weight.shape)
            for a, b in zip(spec.gate_up, spec.down, strict=True)
        }
        if shapes != {((hidden, width), True, (width, hidden // 2))}:
            raise ValueError("Experts must be gated MLPs of one shape.")
        if not 0 < spec.top_k <= len(spec.down):
            raise ValueError(f"A token cannot take {spec.top_k} of {len(spec.down)} experts.")
        first, second = ([*map(self.pack, each)] for each in (spec.gate_up, spec.down))
        gate_up, down = (ffi.new("Layer[]", [x.layout for x in each]) for each in (first, second))
        return PackedExperts(gate_up, down, spec.top_k, first + second)

    def _pack_floats(self, spec: LinearSpec, weight: Tensor, bias: CData) -> PackedLayer:
        weight = (weight if weight.dtype in READABLE_DTYPES else weight.float()).contiguous()
        source = operands.address("weight", weight, weight.dtype, None, None)
        (rows, inputs), data_type = weight.shape, native.DATA_TYPES[weight.dtype]
        matrix = native.struct("Matrix", data=source, type=data_type, rows=rows, inputs=inputs)
        depth, outliers = _round_up(inputs, api.HADAMARD_SIZE), None
        stored = self._numerics.weights[spec.role]
        if stored.kind == "rotated":
            # Without VNNI, 8-bit weights are bounded line by line: see csrc/narrow.h.
            bounded = self._launcher.narrow_sums and stored.bits == 8
            longest = INT8_LINE if bounded else stored.group
            precision, group = api.I8, _largest_divisor(depth, api.HADAMARD_SIZE, longest)
            if spec.role in OUTLIER_ROLES and inputs >= MIN_INPUTS_FOR_OUTLIERS:
                outliers = find_outliers(self._launcher, matrix, depth)
        else:
            precision, group = api.F32, api.HADAMARD_SIZE
        layout, memory = self._allocate(
            spec, replace(stored, group=group), precision, depth, outliers
        )
        self._launcher.run(Program([call(api.PACK, layer=layout, weight=matrix, bias=bias)]))
        return PackedLayer(layout, memory, outliers)

    def _pack_codes(self, spec: LinearSpec, weight: QuantizedWeight, bias: CData) -> PackedLayer:
        padded = _round_up(weight.group, INT8_LINE if weight.group > INT16_LINE else INT16_LINE)
        codes, order = _pad_groups(weight, padded)
        rows, depth = codes.shape
        # Activations get a scale for each group too, so a long group is split.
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
        # Sums in int16 (AVX2) can hold products with any 4-bit codes, but not with 8-bit ones.
        wide = group < INT8_LINE or (self._launcher.narrow_sums and weight.bits == 8)
        integers = api.I16 if wide else api.I8
        precision = integers if self._numerics.integer_matmul else api.F32
        layout, memory = self._allocate(spec, stored, precision, depth)
        layout.order = ffi.NULL if order is None else pointer(order.data_ptr())
        kernel = call(
            api.PACK_CODES,
            layer=layout,
            codes=operands.address("codes", codes, torch.int8, rows, depth),
            zeros=operands.address("zeros", zeros, torch.int8, rows, depth // group),
            scales=operands.floats("scales", scales, rows, depth // group),
            bias=bias,
        )
        self._launcher.run(Program([kernel]))
        return PackedLayer(layout, memory, order)

    def _allocate(
        self,
        spec: LinearSpec,
        stored: WeightFormat,
        precision: int,
        depth: int,
        outliers: Tensor | None = None,
    ) -> tuple[CData, Bytes]:
        rows, inputs = spec.weight.shape
        panel_width = 2 * self._launcher.lanes
        columns = _round_up(rows, panel_width)
        column_bytes = depth * stored.bits // 8 + depth // stored.group * GROUP_BYTES[stored.kind]
        column_bytes += 0 if outliers is None else 2 * len(outliers)
        memory = self._slabs.take(columns * (8 + column_bytes))
        start = memory.ctypes.data
        layout = native.struct(
            "Layer",
            scales=pointer(start),
            bias=pointer(start + 4 * columns),
            groups=pointer(start + 8 * columns),
            outliers=ffi.NULL if outliers is None else pointer(outliers.data_ptr()),
            format=C_FORMATS[stored.kind, stored.bits],
            precision=precision,
            inputs=inputs,
            outputs=rows // 2 if spec.gated else rows,
            panels=columns // panel_width,
            activation=getattr(api, (spec.activation or "identity").upper()),
            gated=spec.gated,
            group=stored.group,
            depth=depth,
            amx=self._launcher.isa == "amx",
        )
        return layout, memory


def _pad_groups(weight: QuantizedWeight, size: int) -> tuple[Tensor, Tensor | None]:
    """The codes with each group padded to `size`, and each position's input: -1 for padding."""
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
