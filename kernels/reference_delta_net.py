"""The gated delta net in plain PyTorch, a token at a time."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .delta_net import UNIT_LENGTH_EPS, DeltaLayer, DeltaState
from .ops import PagedBatch


def delta_net(
    x: Tensor, gates: Tensor, layer: DeltaLayer, state: DeltaState, batch: PagedBatch
) -> Tensor:
    assert batch.recurrent
    inputs, ring, taps = torch.cat([x, gates], 1), state.recent.shape[1], len(layer.conv)
    out = x.new_zeros(len(x), len(layer.rates), layer.value_dim)
    for (start, stop), length, row, seen, drafts in zip(
        pairwise(batch.query_starts.tolist()),
        batch.context_lengths.tolist(),
        batch.table_rows.tolist(),
        batch.recurrent.state_lengths.tolist(),
        batch.recurrent.draft_counts.tolist(),
        strict=True,
    ):
        if seen < 0:
            continue
        first, recent = length - (stop - start), state.recent[row]
        earlier = torch.arange(seen - taps + 1, first, device=x.device)
        past = recent[earlier % ring].masked_fill(earlier[:, None] < 0, 0)
        steps = _steps(torch.cat([past, inputs[start : stop + drafts]]).float(), layer)
        matrix = state.matrices[row] if seen else torch.zeros_like(state.matrices[row])
        for position, (q, k, v, decay, beta) in enumerate(zip(*steps, strict=True), seen):
            matrix = matrix * decay
            matrix = matrix + k.mT * beta * (v - k @ matrix)
            if position >= first:
                out[start + position - first] = (q @ matrix)[:, 0]
                recent[position % ring] = inputs[start + position - first]
            if position == length - 1:
                state.matrices[row] = matrix
    return out


def _steps(inputs: Tensor, layer: DeltaLayer) -> tuple[Tensor, ...]:
    """For each token after the convolution's history: [value heads, 1, n] of q, k, v and gates."""
    key_heads, heads, key_dim, value_dim, taps = layer.sizes
    x, b, a = inputs.split([layer.conv.shape[1], heads, heads], 1)
    mixed = F.silu((x.unfold(0, taps, 1) * layer.conv.T).sum(-1))
    qk, v = mixed.tensor_split([2 * key_heads * key_dim], 1)
    qk = qk.unflatten(1, (2, key_heads, 1, key_dim)).repeat_interleave(heads // key_heads, 2)
    q, k = (qk * (qk.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt()).unbind(1)
    decay = (-layer.rates * F.softplus(a + layer.biases)).exp()
    decay, beta = (each[taps - 1 :, :, None, None] for each in (decay, b.sigmoid()))
    return q / key_dim**0.5, k, v.unflatten(1, (heads, 1, value_dim)), decay, beta
