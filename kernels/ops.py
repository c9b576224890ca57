"""The op interface: every operation that a model runs on a device.

Tensors have one row for each token or image patch. Their last dimension is contiguous; the others
may be strided, since q, k and v are views of one projection.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from .formats import Activation, Numerics, Role
from .quantized import QuantizedWeight
from .sampling import Draw

Packed = TypeVar("Packed")
Cache = TypeVar("Cache")


@dataclass(frozen=True, slots=True)
class Norm:
    """A normalisation over the last dimension."""

    kind: Literal["rms", "layer"]
    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True, slots=True)
class LinearSpec:
    """A linear layer as the checkpoint stores it, with the activation that follows it."""

    weight: Tensor | QuantizedWeight  # [outputs, inputs]; a tensor is of any float dtype
    bias: Tensor | None
    role: Role
    activation: Activation | None = None
    gated: bool = False  # the outputs are [gate, up], and the result is activation(gate) * up


class Prefill(NamedTuple):
    """A sequence with several tokens in a step, as the host knows it."""

    tokens: slice  # of the step's
    context_length: int
    table_row: int


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Where the tokens of one step sit in their sequences and in the KV cache. All int32."""

    query_starts: Tensor  # [sequences + 1]: cumulative token counts (cu_seqlens_q)
    context_lengths: Tensor  # [sequences], counting this step's tokens
    table_rows: Tensor  # [sequences]: each sequence's row of block_tables
    block_tables: Tensor  # [rows, max blocks]
    slots: Tensor  # [tokens]: block * block size + offset
    prefills: Sequence[Prefill] = ()  # all of them, or none: a recorded step does not know them


class Ops(ABC, Generic[Packed, Cache]):
    """One back end. It owns the memory layout of linear weights and of the KV cache.

    A non-finite input gives a non-finite output in its own sequence, and affects no other. Cache
    slots past a sequence's length may hold anything, NaN included.
    """

    # Row counts that between them reach every kernel that a quantized linear layer may run.
    quantized_batch_sizes: tuple[int, ...] = (19,)
    records_prefill = True  # False if prefill is much slower without `PagedBatch.prefills`

    def __init__(self, description: str, device: torch.device, numerics: Numerics) -> None:
        self.description = description  # for the start-up log
        self.device = device
        self.numerics = numerics
        self.dtype: torch.dtype = getattr(torch, numerics.dtype)  # of activations
        self.kv_dtype: torch.dtype = getattr(torch, numerics.kv_dtype)

    @abstractmethod
    def pack_linear(self, spec: LinearSpec) -> Packed:
        """Copies a layer into the layout that `linear` needs. Quantized weights stay quantized."""

    @abstractmethod
    def linear(
        self, x: Tensor, layer: Packed, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """activation(norm(x) @ weight.T + bias); added in place to `residual`, if given."""

    @abstractmethod
    def weight_rows(self, ids: Tensor, layer: Packed) -> Tensor:
        """weight[ids], for a layer that was packed from floats and has no activation.

        A tied LM head is thus the embedding table too.
        """

    @abstractmethod
    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalises x, [tokens, width] or [tokens, heads, width], into a new tensor."""

    @abstractmethod
    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Applies RoPE to x [tokens, heads, dim] in place, pairing j with j + dim/2 (NeoX style).

        cos and sin are float32 [tokens, dim/2].
        """

    @abstractmethod
    def attention(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
        """Non-causal attention within each run of tokens: an image, a tile or a window.

        `bounds` is int32 [runs + 1], the runs' cumulative lengths (cu_seqlens).
        Takes [tokens, heads, dim] and returns [tokens, heads * dim]. If there is only one run, q
        may be any of its queries, with as many heads as k.
        """

    @abstractmethod
    def allocate_cache(
        self, blocks: int, block_size: int, kv_heads: int, dim: int, allow_int8: bool = True
    ) -> Cache:
        """One layer's KV cache. Host memory is not touched until its block is written."""

    @abstractmethod
    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, cache: Cache, slots: Tensor
    ) -> None:
        """Applies RoPE to q in place and to k, and writes k and v to their slots. May clobber k."""

    @abstractmethod
    def paged_attention(self, q: Tensor, cache: Cache, batch: PagedBatch) -> Tensor:
        """Causal attention of q [tokens, heads, dim] over the cache: [tokens, heads * dim]."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw], bitmask: Tensor | None) -> Tensor:
        """Each draw's token, in int64. It overwrites their rows of the finite float32 logits.

        `bitmask` is int32 [masks, words]: bit t % 32 of word t // 32 allows token t, and tokens
        past the last word are forbidden. A draw's token does not depend on the other draws.
        """

    def record(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Returns a function that replays `forward` faster: a CUDA graph, or its like on a CPU.

        `forward` may only call ops and take views. Its input tensors must keep their addresses;
        their contents may change between calls. Recording may or may not run it. A result is valid
        until the next op or replay.
        """
        return forward
