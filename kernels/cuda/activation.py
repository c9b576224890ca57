"""A matmul's epilogue: the activation, the gate and the residual."""

import torch
from torch import Tensor

from ..formats import Activation
from .packing import Layer
from .tiling import Tiles, ceil_div
from .untyped_triton import tl, triton

TILES = Tiles(rows=4, columns=512, warps=4, stages=1)


def activate(
    y: Tensor, activation: Activation, gated: bool, residual: Tensor | None = None
) -> Tensor:
    """For the output of a cuBLAS matmul. Gated columns alternate: gate, up, gate, up."""
    out = y.new_empty(len(y), y.shape[1] // (1 + gated)) if residual is None else residual
    _launch(y, None, None, None, out, activation, gated, residual is not None)
    return out


def rescale(
    sums: Tensor,
    row_scales: Tensor,
    column_scales: Tensor,
    layer: Layer,
    dtype: torch.dtype,
    residual: Tensor | None,
) -> Tensor:
    """Like `activate`, for a product of codes that has yet to get its scales and bias."""
    shape = len(sums), layer.outputs // (1 + layer.gated)
    out = sums.new_empty(shape, dtype=dtype) if residual is None else residual
    activation, gated, accumulates = layer.activation, layer.gated, residual is not None
    _launch(sums, row_scales, column_scales, layer.bias, out, activation, gated, accumulates)
    return out


def _launch(
    y: Tensor,
    row_scales: Tensor | None,
    column_scales: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    activation: Activation | None,
    gated: bool,
    accumulates: bool,
) -> None:
    count, width = y.shape
    _activate[ceil_div(count, TILES.rows), ceil_div(width, TILES.columns)](
        y,
        row_scales,
        column_scales,
        bias,
        out,
        count,
        out.stride(0),
        int(accumulates),
        WIDTH=width,
        ACTIVATION=activation,
        GATED=gated,
        **TILES.options,
    )


@triton.jit(do_not_specialize=["count", "accumulates"])
def _activate(
    source: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    out_stride: tl.tensor,
    accumulates: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    y = tl.load(source + rows * WIDTH + columns, (rows < count) & (columns < WIDTH), 0)
    y = y.to(tl.float32)
    if row_scales is not None:
        y *= tl.load(row_scales + rows, rows < count, 0)
        y *= tl.load(column_scales + columns, columns < WIDTH, 0)
    if bias is not None:
        y += tl.load(bias + columns, columns < WIDTH, 0)
    epilogue(y, out + rows * out_stride, rows < count, accumulates, WIDTH, ACTIVATION, GATED)


@triton.jit
def epilogue(
    y: tl.tensor,
    out_rows: tl.tensor,
    valid_rows: tl.tensor,
    accumulates: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Activates and stores a float32 tile. The grid's second axis says which columns it holds."""
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        result = activated(gate, ACTIVATION) * up
    else:
        result = activated(y, ACTIVATION)
    columns = tl.program_id(1) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    mask = valid_rows & (columns < (WIDTH // 2 if GATED else WIDTH))
    if accumulates:
        result += tl.load(out_rows + columns, mask, 0)
    tl.store(out_rows + columns, result, mask)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= sigmoid(x)
    elif ACTIVATION == "quick_gelu":
        x *= sigmoid(1.702 * x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        x *= sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        tl.static_assert(ACTIVATION is None, "unknown activation")
    return x


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(tl.maximum(x, -80))  # below that, its exponential overflows
