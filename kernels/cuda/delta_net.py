"""The gated delta net, with its convolution. See kernels/delta_net.py.

A program keeps some columns of one head's matrix in registers, and takes a sequence's tokens a
chunk at a time. Within a chunk each token's change to the matrix depends on the earlier ones, which
is a triangular system; all else is matrix products.
"""

from torch import Tensor

from ..delta_net import UNIT_LENGTH_EPS, DeltaLayer, DeltaState
from ..ops import PagedBatch
from .activation import sigmoid
from .flash import padded_dim
from .tiling import Arch, Tiles, ceil_div
from .untyped_triton import tl, triton

# Rows are the tokens of a chunk.
TILES: dict[Arch, Tiles] = {
    "scalar": Tiles(16, 16, warps=16, stages=1),
    "ampere": Tiles(16, 32, warps=8, stages=1),
    "hopper": Tiles(16, 32, warps=8, stages=1),
}
REMEMBERED_COLUMNS = 1024  # by one program
EPS = tl.constexpr(UNIT_LENGTH_EPS)

_VARYING = ["starts", "lengths", "table_rows", "state_lengths", "draft_counts"]


def delta_net(
    x: Tensor, gates: Tensor, layer: DeltaLayer, state: DeltaState, batch: PagedBatch, arch: Arch
) -> Tensor:
    assert batch.recurrent
    key_heads, heads, key_dim, value_dim, taps = layer.sizes
    (_, ring, width), sequences = state.recent.shape, len(batch.context_lengths)
    out, tiles = x.new_empty(len(x), heads, value_dim), TILES[arch]
    inputs = (x, gates, state.recent, x.stride(0), gates.stride(0), ring)
    inputs += (batch.query_starts, batch.context_lengths, batch.table_rows)
    inputs += (batch.recurrent.state_lengths, batch.recurrent.draft_counts)
    shape = {"CHANNELS": x.shape[1], "HEADS": heads}
    _advance[heads, value_dim // tiles.columns, sequences](
        *inputs,
        layer.conv,
        layer.rates,
        layer.biases,
        state.matrices,
        out,
        **shape,
        KEY_HEADS=key_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        TAPS=taps,
        DEPTH=padded_dim(key_dim),
        PRECISION="ieee" if arch == "scalar" else "tf32",
        **tiles.options,
    )
    _remember[ceil_div(width, REMEMBERED_COLUMNS), sequences](
        *inputs, **shape, COLUMNS=REMEMBERED_COLUMNS
    )
    return out


@triton.jit
def _load_inputs(
    source: tl.tuple, positions: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """From the step's tokens, or from the ring if they come before. `new` is at position 0."""
    new, stride, recent, width, ring, first = source
    positions = positions[:, None]
    earlier = recent + tl.maximum(positions, 0) % ring * width
    rows = tl.where(positions < first, earlier, new + positions.to(tl.int64) * stride)
    return tl.load(rows + columns[None, :], mask & (positions >= 0), 0).to(tl.float32)


@triton.jit
def _convolve(
    source: tl.tuple,
    conv: tl.tensor,
    positions: tl.tensor,
    valid: tl.tensor,
    channel: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    columns, in_head = channel + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < COUNT
    sums = tl.zeros((positions.shape[0], WIDTH), tl.float32)
    for tap in tl.range(TAPS):
        inputs = _load_inputs(
            source, positions - (TAPS - 1) + tap, columns, valid[:, None] & in_head[None, :]
        )
        sums += inputs * tl.load(conv + tap * CHANNELS + columns, in_head, 0)[None, :]
    return sums * sigmoid(sums)


@triton.jit
def _unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) + EPS)[:, None]


@triton.jit(do_not_specialize=[*_VARYING, "ring"])
def _advance(
    x: tl.tensor,
    gates: tl.tensor,
    recent: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    ring: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    table_rows: tl.tensor,
    state_lengths: tl.tensor,
    draft_counts: tl.tensor,
    conv: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, column, sequence = tl.program_id(0), tl.program_id(1) * COLUMNS, tl.program_id(2)
    position = tl.load(state_lengths + sequence)
    if position < 0:
        return
    WIDTH: tl.constexpr = CHANNELS + 2 * HEADS
    start, length = tl.load(starts + sequence), tl.load(lengths + sequence)
    first = length - (tl.load(starts + sequence + 1) - start)
    end, row = length + tl.load(draft_counts + sequence), tl.load(table_rows + sequence)
    origin = (start - first).to(tl.int64)  # the token that position 0 would be
    recent += row.to(tl.int64) * ring * WIDTH
    inputs = (x + origin * x_stride, x_stride, recent, WIDTH, ring, first)
    gate_inputs = (gates + origin * gate_stride, gate_stride, recent + CHANNELS, WIDTH, ring, first)
    query = head // (HEADS // KEY_HEADS) * KEY_DIM
    key, value = KEY_HEADS * KEY_DIM + query, 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column

    depths, columns = tl.arange(0, DEPTH)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    matrices += ((row.to(tl.int64) * HEADS + head) * KEY_DIM + depths) * VALUE_DIM + columns
    matrix = tl.load(matrices, (depths < KEY_DIM) & (position > 0), 0)
    steps = tl.arange(0, ROWS)
    later, earlier = steps[:, None], steps[None, :]
    while position < end:
        stop = tl.minimum(position + ROWS, tl.where(position < length, length, end))
        positions = position + steps
        valid = positions < stop
        pair = _load_inputs(gate_inputs, positions, head + HEADS * tl.arange(0, 2), valid[:, None])
        b, a = tl.split(pair)
        a += tl.load(biases + head)
        softplus = tl.maximum(a, 0) + tl.log(1 + tl.exp(-tl.abs(a)))
        logs = tl.where(valid, -tl.load(rates + head) * softplus, 0)
        # Summed over each span anew: a difference of running sums would lose the small terms.
        spans = tl.cumsum(tl.where(later > earlier, logs[:, None], 0), 0)
        between = tl.where(later >= earlier, tl.exp(spans), 0)
        kept, beta = tl.exp(tl.cumsum(logs, 0))[:, None], tl.where(valid, sigmoid(b), 0)[:, None]

        k = _convolve(inputs, conv, positions, valid, key, KEY_DIM, DEPTH, CHANNELS, TAPS)
        k = _unit_length(k)
        v = _convolve(inputs, conv, positions, valid, value, COLUMNS, COLUMNS, CHANNELS, TAPS)
        changes = beta * (v - kept * tl.dot(k, matrix, input_precision=PRECISION))
        overlaps = beta * between * tl.dot(k, k.T, input_precision=PRECISION)
        for step in tl.range(stop - position - 1):  # forward substitution
            settled = tl.sum(tl.where(later == step, changes, 0), 0)
            effects = tl.sum(tl.where((earlier == step) & (later > step), overlaps, 0), 1)
            changes -= effects[:, None] * settled[None, :]

        q = _convolve(inputs, conv, positions, valid, query, KEY_DIM, DEPTH, CHANNELS, TAPS)
        q = _unit_length(q) * KEY_DIM**-0.5
        outputs = kept * tl.dot(q, matrix, input_precision=PRECISION)
        scores = between * tl.dot(q, k.T, input_precision=PRECISION)
        outputs = tl.dot(scores, changes, outputs, input_precision=PRECISION)
        places = ((origin + positions[:, None]) * HEADS + head) * VALUE_DIM + columns
        tl.store(out + places, outputs, (valid & (positions >= first))[:, None])

        to_end = tl.sum(tl.where(later == ROWS - 1, between, 0), 0)[:, None]
        matrix *= tl.exp(tl.sum(logs))
        matrix = tl.dot(k.T, changes * to_end, matrix, input_precision=PRECISION)
        if stop == length:
            tl.store(matrices, matrix, depths < KEY_DIM)
        position = stop


@triton.jit(do_not_specialize=[*_VARYING, "ring"])
def _remember(
    x: tl.tensor,
    gates: tl.tensor,
    recent: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    ring: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    table_rows: tl.tensor,
    state_lengths: tl.tensor,
    draft_counts: tl.tensor,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A kernel of its own, since every head reads the part of the ring that this overwrites."""
    columns, sequence = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    if tl.load(state_lengths + sequence) < 0:
        return
    WIDTH: tl.constexpr = CHANNELS + 2 * HEADS
    start, stop = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    shift, end = tl.load(lengths + sequence) - stop, stop + tl.load(draft_counts + sequence)
    recent += tl.load(table_rows + sequence).to(tl.int64) * ring * WIDTH + columns
    for step_token in tl.range(tl.maximum(start, end - ring), end):
        token = tl.cast(step_token, tl.int64)
        places = tl.where(
            columns < CHANNELS,
            x + token * x_stride + columns,
            gates + token * gate_stride + columns - CHANNELS,
        )
        values = tl.load(places, columns < WIDTH)
        tl.store(recent + (token + shift) % ring * WIDTH, values, columns < WIDTH)
