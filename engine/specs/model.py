"""A whole model's shape, in the same terms for every family."""

from typing import Annotated, Literal, NamedTuple, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from ...kernels.formats import Activation
from ..config import Amount, Count
from ..errors import StartupError
from .adapters import AdapterSpec
from .decoder import DecoderSpec
from .hf import HfSpec
from .pooling import PoolingSpec
from .quantization import QuantizationSpec
from .shards import even_share, shard_channels

Index = Annotated[int, Meta(ge=0)]

# Splitting an encoder costs two all-reduces a layer, which over PCIe take longer than a narrow
# layer does. Published encoders have under 0.7 billion weights, or else over 4 billion.
MIN_SPLIT_PARAMETERS = 1_500_000_000


class VisionShard(NamedTuple):
    """One rank's part of each of the encoder's layers."""

    attention: range  # channels, in whole heads
    mlp: range


class VisionSpec(Struct, frozen=True, kw_only=True):
    """A vision transformer, and the connector that projects its output to the decoder's width."""

    width: Count
    mlp_width: Count
    layers: Count
    heads: Count
    norm_eps: float
    activation: Activation
    patch_size: Count  # the side of a patch, in pixels
    merge_size: Count  # each merge_size x merge_size square of patches becomes one token
    max_item_patches: Count  # in the largest encoder item, not counting a class token
    outer_parameters: Index  # those outside the layers: patch embedding, positions and connector
    norm: Literal["layer", "rms"] = "layer"
    qkv_bias: bool = True
    gated_mlp: bool = False
    native_resolution: bool = False  # an item is a whole image of any shape, not a square tile
    shards: Count = 1  # the ranks that split the layers, or 1 if every rank holds them whole

    # CogVLM2
    marker_tokens: Index = 0  # learned begin-of-image and end-of-image embeddings

    # InternVL
    qk_norm: bool = False  # one RMSNorm across all heads
    transposed_tokens: bool = False  # a tile's tokens are in column-major order

    # Gemma 4
    position_table_length: Count | None = None  # learned positions of rows, and as many of columns
    rope_base: Amount = 10_000.0
    head_norms: bool = False  # on each head of q, k and v; each branch's output has a norm too
    clipped: bool = False  # each linear layer clamps its input and its output
    standardized: bool = False  # the output has a learned shift and scale

    # Qwen2.5-VL
    window_size: Count | None = None  # the side of an attention window, in tokens
    full_attention_layers: tuple[Index, ...] = ()
    positions_per_second: Amount | None = None  # of video; if None, each item advances time by 1

    # Qwen3-VL
    position_table_size: Count | None = None  # the side of the grid of learned positions
    deepstack_layers: tuple[Index, ...] = ()  # their outputs go to the decoder's first layers

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"a vision width of {self.width} does not make {self.heads} heads")
        if self.native_resolution and self.head_dim % 4:
            raise ValueError("rotation by row and column needs vision heads of a multiple of 4")
        if any(layer >= self.layers for layer in self.deepstack_layers):
            raise ValueError(f"deepstack_visual_indexes must be below the depth, {self.layers}")

    def for_ranks(self, ranks: int, mode: Literal["auto", "weights", "data"]) -> Self:
        """Decides whether the ranks split the weights, or else share out the images."""
        if mode == "weights" and ranks > self.heads:
            raise StartupError(
                f"The vision encoder has {self.heads} heads, too few for {ranks} ranks. "
                "Use --mm-encoder-tp-mode data."
            )
        large = self.layer_parameters >= MIN_SPLIT_PARAMETERS and ranks <= self.heads
        return replace(self, shards=ranks if mode == "weights" or (mode == "auto" and large) else 1)

    def shard(self, rank: int) -> VisionShard:
        """Rank 0 has the largest."""
        rank %= self.shards
        return VisionShard(
            even_share(self.width, rank, self.shards, self.head_dim),
            shard_channels(self.mlp_width, rank, self.shards),
        )

    def shard_parameters(self, rank: int) -> int:
        """How many of `layer_parameters` a rank holds."""
        return self._layer_parameters(*map(len, self.shard(rank)))

    def _layer_parameters(self, attention_width: int, mlp_width: int) -> int:
        mlp_matrices = 3 if self.gated_mlp else 2
        return self.layers * self.width * (4 * attention_width + mlp_matrices * mlp_width)

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def layer_parameters(self) -> int:
        """The number of weights in the linear layers of all the transformer layers."""
        return self._layer_parameters(self.width, self.mlp_width)

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.outer_parameters

    @property
    def activations_per_patch(self) -> int:
        """An estimate of the values that a layer holds at once, on the rank with the most."""
        attention, mlp = self.shard(0)
        normalized = self.head_norms * (self.width + 3 * len(attention))
        return 4 * self.width + 4 * len(attention) + 2 * len(mlp) + normalized

    @property
    def max_item_tokens(self) -> int:
        return self.max_item_patches // self.merge_size**2 + self.marker_tokens

    @property
    def feature_sets(self) -> int:
        """How many vectors each token gets: its embedding, and one for each DeepStack layer."""
        return 1 + len(self.deepstack_layers)


class ModelSpec(Struct, frozen=True, kw_only=True):
    family: str  # selects the preprocessor and the network
    decoder: DecoderSpec
    vision: VisionSpec | None = None
    stored_dtype: str = "bfloat16"
    quantization: QuantizationSpec | None = None
    hf: HfSpec | None = None  # if it runs on transformers' own code
    pooling: PoolingSpec | None = None  # if it gives embeddings, and so needs no head
    adapters: tuple[AdapterSpec, ...] = ()

    @property
    def embedding_width(self) -> int:
        """The number of values that the vision encoder outputs for each token."""
        return self.decoder.width * (self.vision.feature_sets if self.vision else 1)
