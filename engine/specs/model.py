"""A whole model's shape, in the same terms for every family."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...kernels.formats import Activation
from ..config import Amount, Count
from .decoder import DecoderSpec
from .quantization import QuantizationSpec

Index = Annotated[int, Meta(ge=0)]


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

    # CogVLM2
    marker_tokens: Index = 0  # learned begin-of-image and end-of-image embeddings

    # InternVL
    qk_norm: bool = False  # one RMSNorm across all heads
    transposed_tokens: bool = False  # a tile's tokens are in column-major order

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
        if self.native_resolution and self.width // self.heads % 4:
            raise ValueError("rotation by row and column needs vision heads of a multiple of 4")
        if any(layer >= self.layers for layer in self.deepstack_layers):
            raise ValueError(f"deepstack_visual_indexes must be below the depth, {self.layers}")

    @property
    def layer_parameters(self) -> int:
        """The number of weights in the linear layers of all the transformer layers."""
        mlp_matrices = 3 if self.gated_mlp else 2
        return self.layers * self.width * (4 * self.width + mlp_matrices * self.mlp_width)

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.outer_parameters

    @property
    def activations_per_patch(self) -> int:
        """An estimate of the values that a layer holds at once."""
        return 8 * self.width + 2 * self.mlp_width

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

    @property
    def embedding_width(self) -> int:
        """The number of values that the vision encoder outputs for each token."""
        return self.decoder.width * (self.vision.feature_sets if self.vision else 1)
