"""The operands of the gated delta net, the recurrent mixer of Qwen3.5.

Each value head keeps a matrix S, and each token does this with its query, key and value, which come
from a short causal convolution, a SiLU and, for the first two, normalisation to unit length:

    S *= exp(-rate * softplus(a + bias))
    S += key (outer) sigmoid(b) * (value - key @ S)
    output = query @ S / sqrt(key_dim)

S cannot be rewound, so draft tokens never enter the stored S. Their inputs stay in the ring that
the convolution reads too, and the next step first replays those that were accepted.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

UNIT_LENGTH_EPS = 1e-6


@dataclass(frozen=True, slots=True)
class DeltaLayer:
    """Its tensors are contiguous float32. Consecutive value heads share a key head."""

    key_heads: int
    key_dim: int
    value_dim: int  # a multiple of 64
    conv: Tensor  # [taps, channels], the oldest tap first; channels are queries, keys and values
    rates: Tensor  # [value heads]
    biases: Tensor  # [value heads]

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        return self.key_heads, len(self.rates), self.key_dim, self.value_dim, len(self.conv)


class DeltaState(NamedTuple):
    """One layer's state for each table row. A row that starts at position 0 may hold anything."""

    matrices: Tensor  # float32 [rows, value heads, key_dim, value_dim], in a back end's own order
    # [rows, ring, channels + 2 * value heads]: a token's inputs, then b and a, at position % ring.
    # The ring holds the taps but one, and the most draft tokens.
    recent: Tensor


@dataclass(frozen=True, slots=True)
class RecurrentBatch:
    """What recurrent layers need beside a `PagedBatch`. Both are int32 [sequences]."""

    # How many of its row's tokens the stored state has seen; -1 for a draft token, and for padding.
    state_lengths: Tensor
    draft_counts: Tensor  # how many of the next tokens of the step are its drafts
