"""The language model's shape, layer by layer, and what each layer costs on a rank.

A layer has two halves: a mixer, through which tokens see each other, and an MLP. A new kind of
either is a subclass of `HalfSpec` here, and a class that runs it in `workers/layers/`.
"""

from collections.abc import Callable
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from ...kernels.formats import Activation, Numerics
from ..config import Count
from .rope import RopeSpec
from .shards import HeadShard, shard_channels, shard_heads


class HalfSpec(Struct, frozen=True, kw_only=True, tag=True):
    """A mixer or an MLP, with the RMSNorm before it. Each cost is for one rank."""

    width: Count  # the model's hidden size
    norm_eps: float

    def weight_count(self, rank: int, ranks: int) -> int:
        """The number of weights in its linear layers."""
        raise NotImplementedError

    @property
    def activations_per_token(self) -> int:
        """An estimate of the values that it holds at once during a step, ignoring sharding."""
        raise NotImplementedError

    def bytes_per_token(self, numerics: Numerics, rank: int, ranks: int) -> int:
        """What it keeps in the KV cache for each token."""
        return 0

    def bytes_per_row(self, numerics: Numerics, rank: int, ranks: int) -> int:
        """What it keeps for each running sequence, whatever the sequence's length."""
        return 0


class AttentionSpec(HalfSpec, frozen=True, kw_only=True):
    """Causal grouped-query attention over the whole context."""

    heads: Count
    kv_heads: Count
    head_dim: Count
    rope: RopeSpec
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # an RMSNorm on each query head and each key head

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} attention heads cannot share {self.kv_heads} KV heads")
        if self.rope.dim != self.head_dim:
            raise ValueError(f"RoPE must rotate all {self.head_dim} channels of a head")

    def shard(self, rank: int, ranks: int) -> HeadShard:
        return shard_heads(self.heads, self.kv_heads, rank, ranks)

    def weight_count(self, rank: int, ranks: int) -> int:
        query, kv = self.shard(rank, ranks)
        return 2 * (len(query) + len(kv)) * self.head_dim * self.width  # q and o, k and v

    @property
    def activations_per_token(self) -> int:
        return 8 * self.width

    def bytes_per_token(self, numerics: Numerics, rank: int, ranks: int) -> int:
        return 2 * len(self.shard(rank, ranks).kv) * numerics.kv_head_bytes(self.head_dim)


class DenseMlpSpec(HalfSpec, frozen=True, kw_only=True):
    """down(activation(gate(x)) * up(x))"""

    intermediate_width: Count
    activation: Activation = "silu"
    bias: bool = False

    def shard(self, rank: int, ranks: int) -> range:
        """The intermediate channels that a rank holds."""
        return shard_channels(self.intermediate_width, rank, ranks)

    def weight_count(self, rank: int, ranks: int) -> int:
        return 3 * len(self.shard(rank, ranks)) * self.width

    @property
    def activations_per_token(self) -> int:
        return 4 * self.intermediate_width


class PerModalityAttentionSpec(AttentionSpec, frozen=True, kw_only=True):
    """CogVLM2's attention: image tokens have projections of their own, but share the KV cache."""

    def weight_count(self, rank: int, ranks: int) -> int:
        return 2 * super().weight_count(rank, ranks)


class PerModalityMlpSpec(DenseMlpSpec, frozen=True, kw_only=True):
    """CogVLM2's MLP: one for text tokens, and another of the same shape for image tokens."""

    def weight_count(self, rank: int, ranks: int) -> int:
        return 2 * super().weight_count(rank, ranks)


class LayerSpec(Struct, frozen=True):
    mixer: AttentionSpec | PerModalityAttentionSpec
    mlp: DenseMlpSpec | PerModalityMlpSpec

    @property
    def activations_per_token(self) -> int:
        return self.mixer.activations_per_token + self.mlp.activations_per_token


class DecoderSpec(Struct, frozen=True, kw_only=True):
    vocab_size: Count
    width: Count
    layers: tuple[LayerSpec, ...]
    max_positions: Count  # after any RoPE scaling
    norm_eps: float  # of the final norm
    tied_head: bool

    @property
    def halves(self) -> list[HalfSpec]:
        return [half for layer in self.layers for half in (layer.mixer, layer.mlp)]

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [half for half in self.halves if isinstance(half, AttentionSpec)]

    @property
    def ropes(self) -> list[RopeSpec]:
        """The distinct RoPE settings of the layers."""
        return list(dict.fromkeys(attention.rope for attention in self.attentions))

    @property
    def dynamic_rope_from(self) -> int | None:
        """The prompt length above which some layer's RoPE base depends on that length."""
        return min(filter(None, (rope.dynamic_from for rope in self.ropes)), default=None)

    def check_tensor_parallel_size(self, ranks: int) -> None:
        """Raises StartupError if some layer has too few heads to give each rank one."""
        for attention in sorted(self.attentions, key=lambda attention: attention.heads):
            attention.shard(0, ranks)

    def with_ropes(self, change: Callable[[RopeSpec], RopeSpec]) -> Self:
        """A copy with `change` applied to the RoPE of every attention layer."""
        layers = tuple(
            replace(layer, mixer=replace(layer.mixer, rope=change(layer.mixer.rope)))
            if isinstance(layer.mixer, AttentionSpec)
            else layer
            for layer in self.layers
        )
        return replace(self, layers=layers)
