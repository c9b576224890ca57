"""The op interface: every operation that a model runs on a device.

Tensors have one row for each token or image patch. Their last dimension is contiguous; the others
may be strided, since q, k and v are views of one projection.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from .delta_net import DeltaLayer, DeltaState, RecurrentBatch
from .formats import Activation, Gate, Numerics, Role
from .lora import LoraSpec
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


@dataclass(frozen=True, slots=True)
class ExpertsSpec:
    """Routed experts: MLPs of one shape and with no biases, of which a token takes `top_k`."""

    gate_up: Sequence[LinearSpec]  # gated
    down: Sequence[LinearSpec]
    top_k: int


class Prefill(NamedTuple):
    """A sequence with several tokens in a step, as the host knows it."""

    tokens: slice  # of the step's
    context_length: int
    table_row: int


class Mask(NamedTuple):
    """How a layer's attention differs from plain causal attention."""

    window: int = 0  # a query sees only this many positions up to its own; 0 for all
    two_way: bool = False  # it also sees its `PagedBatch.lookahead` later ones
    soft_cap: float = 0.0  # a score s becomes soft_cap * tanh(s / soft_cap)


CAUSAL = Mask()


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Where the tokens of one step sit in their sequences and in the KV cache. All int32."""

    query_starts: Tensor  # [sequences + 1]: cumulative token counts (cu_seqlens_q)
    context_lengths: Tensor  # [sequences], counting this step's tokens
    table_rows: Tensor  # [sequences]: each sequence's row of block_tables
    block_tables: Tensor  # [rows, max blocks]
    slots: Tensor  # [tokens]: block * block size + offset
    prefills: Sequence[Prefill] = ()  # all of them, or none: a recorded step does not know them
    recurrent: RecurrentBatch | None = None
    lookahead: Tensor | None = None  # [tokens]: how many later ones are of the same image
    windowed: "PagedBatch | None" = None  # the same step, in the blocks of sliding-window layers

    @property
    def last_tokens(self) -> Tensor:
        """[sequences]: where each one's last token is among the step's."""
        return self.query_starts[1:] - 1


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
    def pack_lora(self, spec: LoraSpec) -> Any:
        """Like `pack_linear`, for `lora`."""

    @abstractmethod
    def lora(
        self, x: Tensor, layer: Any, slots: Tensor, y: Tensor, norm: Norm | None = None
    ) -> Tensor:
        """activation(y + norm(x) @ A.T @ B.T), where each token takes the A and B of its slot.

        `slots` is int32 [tokens], and may be expanded. y is overwritten; with no activation, by
        the result.
        """

    @abstractmethod
    def pack_experts(self, spec: ExpertsSpec) -> Any:
        """Like `pack_linear`, for `experts`."""

    @abstractmethod
    def experts(
        self, x: Tensor, layer: Any, scores: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """Each token through the experts with its best scores [tokens, experts].

        Their outputs are weighted by the softmax of those scores, and added in place to `residual`,
        if given.
        """

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, kind: Gate) -> None:
        """Multiplies x [tokens, width] in place by kind(gates), of its shape or of one column."""

    @abstractmethod
    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """Normalises x, [tokens, width] or [tokens, heads, width], into a new tensor.

        Or the result is added in place to `residual`, which is contiguous.
        """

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
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: Cache,
        slots: Tensor,
        mask: Mask = CAUSAL,
    ) -> None:
        """Applies RoPE to q in place and to k, and writes k and v to their slots. May clobber k.

        `mask` is that of the attention which will read them, since the two are checked as a pair.
        """

    @abstractmethod
    def paged_attention(
        self, q: Tensor, cache: Cache, batch: PagedBatch, mask: Mask = CAUSAL
    ) -> Tensor:
        """Causal attention of q [tokens, heads, dim] over the cache: [tokens, heads * dim].

        Slots that have left the window of a sequence's first query may hold anything.
        """

    @abstractmethod
    def delta_net(
        self, x: Tensor, gates: Tensor, layer: DeltaLayer, state: DeltaState, batch: PagedBatch
    ) -> Tensor:
        """From x [tokens, channels], and b then a in `gates`, to [tokens, value heads, value_dim].

        It brings each sequence's state up to its context length. Padding's outputs are undefined.
        """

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
