"""The gated delta net, with its convolution. See kernels/delta_net.py.

A program keeps some columns of one head's matrix in registers, and takes a sequence's tokens a
chunk at a time. Within a chunk each token's change to the matrix depends on the earlier ones, which
is a triangular system; all else is matrix products. In a decode step, or with no tensor cores, a
chunk is one token.
"""

from torch import Tensor

from ..delta_net import UNIT_LENGTH_EPS, DeltaLayer, DeltaState
from ..ops import PagedBatch
from .activation import sigmoid
from .flash import padded_dim
from .tiling import Arch, Tiles, ceil_div
from .untyped_triton import tl, triton

# Rows are the tokens of a chunk.
CHUNKED, STEPWISE = Tiles(16, 16, warps=8, stages=1), Tiles(1, 32, warps=4, stages=1)
REMEMBERED_COLUMNS = 1024  # by one program
EPS = tl.constexpr(UNIT_LENGTH_EPS)

_VARYING = ["starts", "lengths", "table_rows", "state_lengths", "draft_counts"]


def delta_net(
    x: Tensor, gates: Tensor, layer: DeltaLayer, state: DeltaState, batch: PagedBatch, arch: Arch
) -> Tensor:
    assert batch.recurrent
    key_heads, heads, key_dim, value_dim, taps = layer.sizes
    (_, ring, width), sequences = state.recent.shape, len(batch.context_lengths)
    out = x.new_empty(len(x), heads, value_dim)
    tiles = STEPWISE if arch == "scalar" or len(x) <= sequences else CHUNKED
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


@triton.jit
def _solve_chunk(
    matrix: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    beta: tl.tensor,
    logs: tl.tensor,
    count: tl.tensor,
) -> tl.tuple:
    """Each token's change to the matrix; the decay between any two; and that since the start."""
    later, earlier = tl.arange(0, k.shape[0])[:, None], tl.arange(0, k.shape[0])[None, :]
    # Summed over each span anew: a difference of running sums would lose the small terms.
    spans = tl.cumsum(tl.where(later > earlier, logs[:, None], 0), 0)
    between, kept = (
        tl.where(later >= earlier, tl.exp(spans), 0),
        tl.exp(tl.cumsum(logs, 0))[:, None],
    )
    changes, overlaps = beta * (v - kept * tl.dot(k, matrix)), beta * between * tl.dot(k, k.T)
    for step in tl.range(count - 1):  # forward substitution
        settled = tl.sum(tl.where(later == step, changes, 0), 0)
        effects = tl.sum(tl.where((earlier == step) & (later > step), overlaps, 0), 1)
        changes -= effects[:, None] * settled[None, :]
    return changes, between, kept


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
    matrices += (row.to(tl.int64) * HEADS + head) * (KEY_DIM * VALUE_DIM)
    matrix = tl.load(
        matrices + (depths * VALUE_DIM + columns), (depths < KEY_DIM) & (position > 0), 0
    )
    while position < end:
        stop = tl.minimum(position + ROWS, tl.where(position < length, length, end))
        positions = position + tl.arange(0, ROWS)
        valid = positions < stop
        q = _convolve(inputs, conv, positions, valid, query, KEY_DIM, DEPTH, CHANNELS, TAPS)
        q = _unit_length(q) * KEY_DIM**-0.5
        recalled = q if ROWS == 1 else tl.dot(q, matrix)
        k = _convolve(inputs, conv, positions, valid, key, KEY_DIM, DEPTH, CHANNELS, TAPS)
        k = _unit_length(k)
        scores = q if ROWS == 1 else tl.dot(q, k.T)  # so that q's registers are free from here on
        v = _convolve(inputs, conv, positions, valid, value, COLUMNS, COLUMNS, CHANNELS, TAPS)
        pair = _load_inputs(gate_inputs, positions, head + HEADS * tl.arange(0, 2), valid[:, None])
        b, a = tl.split(pair)
        a += tl.load(biases + head)
        softplus = tl.maximum(a, 0) + tl.log(1 + tl.exp(-tl.abs(a)))
        logs = tl.where(valid, -tl.load(rates + head) * softplus, 0)
        beta = tl.where(valid, sigmoid(b), 0)[:, None]
        if ROWS == 1:
            matrix *= tl.exp(tl.sum(logs))
            matrix += k.T * (beta * (v - tl.sum(k.T * matrix, 0)[None, :]))
            outputs = tl.sum(q.T * matrix, 0)[None, :]
        else:
            changes, between, kept = _solve_chunk(matrix, k, v, beta, logs, stop - position)
            outputs = tl.dot(between * scores, changes, kept * recalled)
            to_end = tl.sum(tl.where(tl.arange(0, ROWS)[:, None] == ROWS - 1, between, 0), 0)
            matrix = tl.dot(k.T, changes * to_end[:, None], matrix * tl.exp(tl.sum(logs)))
        places = ((origin + positions[:, None]) * HEADS + head) * VALUE_DIM + columns
        tl.store(out + places, outputs, (valid & (positions >= first))[:, None])
        if stop == length:
            tl.store(matrices + (depths * VALUE_DIM + columns), matrix, depths < KEY_DIM)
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
