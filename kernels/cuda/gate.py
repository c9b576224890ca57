"""Multiplies activations by their gates."""

from torch import Tensor

from ..formats import Activation, Gate
from .activation import TILES, activated, sigmoid
from .tiling import ceil_div
from .untyped_triton import tl, triton


def gate(x: Tensor, gates: Tensor, kind: Gate | Activation) -> None:
    count, width = x.shape
    _gate[ceil_div(count, TILES.rows), ceil_div(width, TILES.columns)](
        x,
        gates,
        count,
        x.stride(0),
        gates.stride(0),
        WIDTH=width,
        GATE_STEP=int(gates.shape[1] > 1),
        KIND=kind,
        **TILES.options,
    )


@triton.jit(do_not_specialize=["count"])
def _gate(
    x: tl.tensor,
    gates: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    WIDTH: tl.constexpr,
    GATE_STEP: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (rows < count) & (columns < WIDTH)
    factors = tl.load(gates + rows * gate_stride + columns * GATE_STEP, mask, 0).to(tl.float32)
    if KIND == "sigmoid":
        factors = sigmoid(factors)
    elif KIND != "identity":
        factors = activated(factors, KIND)
    x += rows * x_stride + columns
    tl.store(x, tl.load(x, mask, 0) * factors, mask)
