"""One pass over each row before a matmul: normalising, reordering and quantizing it."""

import torch
from torch import Tensor

from ..ops import Norm
from .rounding import quantize_rows, quantize_rows_to_fp8, row_amax
from .tiling import ceil_div, next_power_of_two
from .untyped_triton import tl, triton

MIN_VALUES_PER_PROGRAM = 2048
VALUES_PER_WARP = 512


def prepare(x: Tensor, norm: Norm | None, order: Tensor | None = None) -> Tensor:
    """norm(x)[..., order]"""
    if norm is None and order is None:
        return x
    out = x.new_empty(x.shape)
    _launch(x, norm, order, out, None)
    return out


def add_normalized(x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
    _launch(x, norm, None, residual, None, adds=True)
    return residual


def prepare_int8(x: Tensor, norm: Norm | None, order: Tensor | None) -> tuple[Tensor, Tensor]:
    """Like `prepare`, but quantized to int8, with a scale for each row."""
    codes, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    _launch(x, norm, order, codes, scales)
    return codes, scales


def prepare_fp8(x: Tensor, norm: Norm | None, group: int) -> tuple[Tensor, Tensor]:
    """norm(x) in e4m3, and scales [rows, groups]. A group is a power of two, or the whole row."""
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), ceil_div(x.shape[1], group), dtype=torch.float32)
    _launch(x, norm, None, codes, scales, next_power_of_two(group))
    return codes, scales


def _launch(
    x: Tensor,
    norm: Norm | None,
    order: Tensor | None,
    out: Tensor,
    scales: Tensor | None,
    fp8_group: int | None = None,
    adds: bool = False,
) -> None:
    heads, head_stride = (x.shape[1], x.stride(1)) if x.ndim == 3 else (1, 0)
    count, columns = len(x) * heads, next_power_of_two(x.shape[-1])
    rows = max(MIN_VALUES_PER_PROGRAM // columns, 1)
    weight, bias, eps = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
    _prepare[(ceil_div(count, rows),)](
        x,
        weight,
        bias,
        order,
        out,
        scales,
        count,
        x.stride(0),
        eps,
        CENTERS=norm is not None and norm.kind == "layer",
        ADDS=adds,
        FP8_GROUP=fp8_group,
        HEADS=heads,
        HEAD_STRIDE=head_stride,
        WIDTH=x.shape[-1],
        ROWS=rows,
        COLUMNS=columns,
        num_warps=min(rows * columns // VALUES_PER_WARP, 16),
    )


@triton.jit(do_not_specialize=["count"])
def _prepare(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    count: tl.tensor,
    token_stride: tl.tensor,
    eps: tl.tensor,
    CENTERS: tl.constexpr,
    ADDS: tl.constexpr,
    FP8_GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    in_row = columns < WIDTH
    mask = (rows < count)[:, None] & in_row
    inputs = columns if order is None else tl.load(order + columns, in_row, 0)
    starts = rows // HEADS * token_stride + rows % HEADS * HEAD_STRIDE
    x = tl.load(source + starts[:, None] + inputs, mask, 0).to(tl.float32)
    if CENTERS:
        x = tl.where(mask, x - tl.sum(x, 1)[:, None] / WIDTH, 0)
    if weight is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
        x *= tl.load(weight + inputs, in_row, 0)
    if bias is not None:
        x += tl.load(bias + inputs, in_row, 0)
    if ADDS:
        x += tl.load(out + rows[:, None] * WIDTH + columns, mask, 0)
    if FP8_GROUP is not None:
        GROUPS: tl.constexpr = (WIDTH + FP8_GROUP - 1) // FP8_GROUP
        SPAN: tl.constexpr = COLUMNS // FP8_GROUP
        codes, scales = quantize_rows_to_fp8(tl.reshape(x, (ROWS * SPAN, FP8_GROUP)))
        x, scales = tl.reshape(codes, (ROWS, COLUMNS)), tl.reshape(scales, (ROWS, SPAN))
        groups = tl.arange(0, SPAN)[None, :]
        stored = (rows < count)[:, None] & (groups < GROUPS)
        tl.store(out_scales + rows[:, None] * GROUPS + groups, scales, stored)
    elif out_scales is not None:
        x, scales = quantize_rows(x, row_amax(x))
        tl.store(out_scales + rows, scales, rows < count)
    tl.store(out + rows[:, None] * WIDTH + columns, x, mask)
