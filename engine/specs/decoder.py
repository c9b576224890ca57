"""The language model's shape, layer by layer, and what each layer costs on a rank.

A layer has two halves: a mixer, through which tokens see each other, and an MLP. A new kind of
either is a subclass of `HalfSpec` here, and a class that runs it in `workers/layers/`.
"""

from collections.abc import Callable
from math import prod
from typing import Annotated, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from ...kernels.formats import Activation, Numerics
from ..config import Count
from .rope import RopeSpec
from .shards import HeadShard, shard_channels, shard_heads


class HalfSpec(Struct, frozen=True, kw_only=True, tag=True):
    """A mixer or an MLP, with the RMSNorm before it. Each cost is for one rank."""

    width: Count  # the model's hidden size
    norm_eps: float
    post_norm: bool = False  # a second RMSNorm, on its output

    def weight_count(self, rank: int, ranks: int) -> int:
        """The number of weights in its linear layers."""
        raise NotImplementedError

    def gate_weight_count(self, rank: int, ranks: int) -> int:
        """The number of further weights, in narrow layers that are never quantized."""
        return 0

    @property
    def active_weight_count(self) -> int:
        """How many weights one token is multiplied by, on all ranks together."""
        return self.weight_count(0, 1)

    @property
    def activations_per_token(self) -> int:
        """An estimate of the values that it holds at once during a step, ignoring sharding."""
        raise NotImplementedError

    def bytes_per_token(self, numerics: Numerics, rank: int, ranks: int) -> int:
        """What it keeps in the KV cache for each token."""
        return 0

    def bytes_per_window_token(self, numerics: Numerics, rank: int, ranks: int) -> int:
        """What it keeps for each token until that leaves the sliding window."""
        return 0

    def bytes_per_row(self, numerics: Numerics, rank: int, ranks: int) -> int:
        """What it keeps for each running sequence, whatever the sequence's length."""
        return 0


class AttentionSpec(HalfSpec, frozen=True, kw_only=True):
    """Causal grouped-query attention."""

    heads: Count
    kv_heads: Count
    head_dim: Count
    rope: RopeSpec
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # an RMSNorm on each query head and each key head
    output_gate: bool = False  # a sigmoid gate on each channel, from the query's projection
    window: Annotated[int, Meta(ge=0)] = 0  # the positions that a token sees; 0 for all
    two_way: bool = False  # the tokens of an image all see each other
    scale: float | None = None  # of the scores, if not head_dim ** -0.5. It needs `qk_norm`
    soft_cap: float = 0.0  # of the scores
    value_norm: bool = False  # an RMSNorm with no weights on each value head
    keys_as_values: bool = False  # one projection gives both
    kv_layer: int | None = None  # an earlier one, whose keys and values it uses

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} attention heads cannot share {self.kv_heads} KV heads")
        if self.rope.dim + self.rope.unrotated != self.head_dim:
            raise ValueError(f"RoPE must account for all {self.head_dim} channels of a head")

    @property
    def kv_projections(self) -> int:
        return 0 if self.kv_layer is not None else 1 if self.keys_as_values else 2

    def shard(self, rank: int, ranks: int) -> HeadShard:
        return shard_heads(self.heads, self.kv_heads, rank, ranks)

    def weight_count(self, rank: int, ranks: int) -> int:
        query, kv = self.shard(rank, ranks)
        heads = (2 + self.output_gate) * len(query) + self.kv_projections * len(kv)
        return heads * self.head_dim * self.width

    @property
    def activations_per_token(self) -> int:
        return max(8 * self.width, (4 + self.output_gate) * self.heads * self.head_dim)

    def bytes_per_token(self, numerics: Numerics, rank: int, ranks: int) -> int:
        return 0 if self.window else self.kv_bytes(numerics, rank, ranks)

    def bytes_per_window_token(self, numerics: Numerics, rank: int, ranks: int) -> int:
        return self.kv_bytes(numerics, rank, ranks) if self.window else 0

    def kv_bytes(self, numerics: Numerics, rank: int, ranks: int) -> int:
        heads = len(self.shard(rank, ranks).kv) if self.kv_layer is None else 0
        return 2 * heads * numerics.kv_head_bytes(self.head_dim)


class DeltaNetSpec(HalfSpec, frozen=True, kw_only=True):
    """The gated delta net: a recurrent mixer, with a state of fixed size and no KV cache."""

    key_heads: Count
    value_heads: Count
    key_dim: Annotated[int, Meta(ge=1, le=256)]
    value_dim: Annotated[int, Meta(ge=64, le=256, multiple_of=64)]
    taps: Annotated[int, Meta(ge=2, le=8)]  # of its convolution
    draft_tokens: int = 0  # the most in a step, whose inputs it must keep

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.value_heads} value heads cannot share {self.key_heads} keys")

    def shard(self, rank: int, ranks: int) -> HeadShard:
        """Its `query` is the value heads, and its `kv` the key heads."""
        return shard_heads(self.value_heads, self.key_heads, rank, ranks)

    def channels(self, rank: int, ranks: int) -> int:
        """Of the convolution: queries, keys and values."""
        values, keys = self.shard(rank, ranks)
        return 2 * len(keys) * self.key_dim + len(values) * self.value_dim

    def state_shapes(self, rank: int, ranks: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """For one row, of the two tensors of a `DeltaState`."""
        heads = len(self.shard(rank, ranks).query)
        recent = self.taps - 1 + self.draft_tokens, self.channels(rank, ranks) + 2 * heads
        return (heads, self.key_dim, self.value_dim), recent

    def weight_count(self, rank: int, ranks: int) -> int:
        values = len(self.shard(rank, ranks).query) * self.value_dim
        return (self.channels(rank, ranks) + 2 * values) * self.width  # and z, and the output

    def gate_weight_count(self, rank: int, ranks: int) -> int:
        heads = len(self.shard(rank, ranks).query)
        return 2 * heads * self.width + self.taps * self.channels(rank, ranks)

    @property
    def activations_per_token(self) -> int:
        return 2 * self.width + self.channels(0, 1) + 3 * self.value_heads * self.value_dim

    def bytes_per_row(self, numerics: Numerics, rank: int, ranks: int) -> int:
        matrices, recent = map(prod, self.state_shapes(rank, ranks))
        return 4 * matrices + recent * numerics.activation_bytes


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


class MoeSpec(HalfSpec, frozen=True, kw_only=True):
    """A mixture of experts. Ranks split each expert's channels, so all do equal work."""

    experts: Count
    top_k: Count
    expert: DenseMlpSpec
    shared: DenseMlpSpec | None = None  # every token takes it, through a sigmoid gate

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise ValueError(f"a token cannot take {self.top_k} of {self.experts} experts")

    def weight_count(self, rank: int, ranks: int) -> int:
        shared = self.shared.weight_count(rank, ranks) if self.shared else 0
        return shared + self.experts * self.expert.weight_count(rank, ranks)

    def gate_weight_count(self, rank: int, ranks: int) -> int:
        return (self.experts + bool(self.shared)) * self.width

    @property
    def routed_weight_count(self) -> int:
        """Of the experts that one token takes."""
        return self.top_k * self.expert.weight_count(0, 1)

    @property
    def active_weight_count(self) -> int:
        return self.routed_weight_count + (self.shared.weight_count(0, 1) if self.shared else 0)

    @property
    def activations_per_token(self) -> int:
        shared = self.shared.activations_per_token if self.shared else 0
        return shared + self.top_k * (self.expert.intermediate_width + 2 * self.width)


class NormedMoeSpec(MoeSpec, frozen=True, kw_only=True):
    """Gemma 4's. The shared MLP has no gate, and it and the experts have norms of their own."""

    def gate_weight_count(self, rank: int, ranks: int) -> int:
        return self.experts * self.width


class LayerInputSpec(HalfSpec, frozen=True, kw_only=True):
    """Gemma 4's per-layer embeddings: a layer gates in a short vector of its own for each token."""

    input_width: Count
    activation: Activation

    def weight_count(self, rank: int, ranks: int) -> int:
        return 3 * self.input_width * self.width  # with its share of the model's projection

    @property
    def activations_per_token(self) -> int:
        return self.input_width + self.width


class PerModalityAttentionSpec(AttentionSpec, frozen=True, kw_only=True):
    """CogVLM2's attention: image tokens have projections of their own, but share the KV cache."""

    def weight_count(self, rank: int, ranks: int) -> int:
        return 2 * super().weight_count(rank, ranks)


class PerModalityMlpSpec(DenseMlpSpec, frozen=True, kw_only=True):
    """CogVLM2's MLP: one for text tokens, and another of the same shape for image tokens."""

    def weight_count(self, rank: int, ranks: int) -> int:
        return 2 * super().weight_count(rank, ranks)


class BareAttentionSpec(AttentionSpec, frozen=True, kw_only=True):
    """Attention without its projections or RoPE, which transformers' own code runs."""

    def weight_count(self, rank: int, ranks: int) -> int:
        return 0


class CountedSpec(HalfSpec, frozen=True, kw_only=True):
    """All else in such a layer. Only its costs are known."""

    weights: int
    unquantized_weights: int
    active_weights: int
    activations: int

    def weight_count(self, rank: int, ranks: int) -> int:
        return self.weights

    def gate_weight_count(self, rank: int, ranks: int) -> int:
        return self.unquantized_weights

    @property
    def active_weight_count(self) -> int:
        return self.active_weights

    @property
    def activations_per_token(self) -> int:
        return self.activations


class LayerSpec(Struct, frozen=True):
    mixer: AttentionSpec | PerModalityAttentionSpec | BareAttentionSpec | DeltaNetSpec
    mlp: DenseMlpSpec | PerModalityMlpSpec | MoeSpec | NormedMoeSpec | CountedSpec
    layer_input: LayerInputSpec | None = None
    scaled: bool = False  # its output, residual and all, is multiplied by a stored scalar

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
    embedding_scale: float = 1.0
    logit_soft_cap: float = 0.0
    overflows_float16: bool = False
    media_input_id: int = 0  # the token whose per-layer embeddings stand for media
    two_way_prompts: bool = False  # two-way layers see the whole prompt, not only one image

    @property
    def halves(self) -> list[HalfSpec]:
        parts = ((layer.mixer, layer.mlp, layer.layer_input) for layer in self.layers)
        return [half for each in parts for half in each if half]

    @property
    def layer_inputs_width(self) -> int:
        """Of a token's per-layer embeddings, for all the layers."""
        return sum(layer.layer_input.input_width for layer in self.layers if layer.layer_input)

    @property
    def window(self) -> int:
        """The widest sliding window; 0 if no layer has one."""
        return max(attention.window for attention in self.attentions)

    @property
    def is_two_way(self) -> bool:
        return any(attention.two_way for attention in self.attentions)

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [half for half in self.halves if isinstance(half, AttentionSpec)]

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer.mixer, DeltaNetSpec) for layer in self.layers)

    @property
    def active_weight_count(self) -> int:
        return sum(half.active_weight_count for half in self.halves)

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
        for layer in self.layers:
            layer.mixer.shard(0, ranks)

    def with_draft_tokens(self, most: int) -> Self:
        layers = tuple(
            replace(layer, mixer=replace(layer.mixer, draft_tokens=most))
            if isinstance(layer.mixer, DeltaNetSpec)
            else layer
            for layer in self.layers
        )
        return replace(self, layers=layers)

    def with_ropes(self, change: Callable[[RopeSpec], RopeSpec]) -> Self:
        """A copy with `change` applied to the RoPE of every attention layer."""
        layers = tuple(
            replace(layer, mixer=replace(layer.mixer, rope=change(layer.mixer.rope)))
            if isinstance(layer.mixer, AttentionSpec)
            else layer
            for layer in self.layers
        )
        return replace(self, layers=layers)
