"""A model's sizes, in the same terms for every family."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ..config import Amount, Count
from .quantization import QuantizationSpec
from .rope import RopeSpec

Index = Annotated[int, Meta(ge=0)]


class DecoderSpec(Struct, frozen=True, kw_only=True):
    vocab_size: Count
    width: Count
    mlp_width: Count
    layers: Count
    heads: Count
    kv_heads: Count
    head_dim: Count
    max_positions: Count  # as far as RoPE scaling stretches them
    norm_eps: float
    rope: RopeSpec
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_head: bool
    qk_norm: bool = False  # on each head
    experts: Count = 1  # sets of linear layers in a block

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} attention heads cannot share {self.kv_heads} KV heads")
        if self.head_dim % 2:
            raise ValueError(f"RoPE needs heads of even size, not {self.head_dim}")
        if self.rope.sections and 2 * sum(self.rope.sections) != self.head_dim:
            raise ValueError(f"mrope_section must add up to {self.head_dim // 2}, half a head")


class VisionSpec(Struct, frozen=True, kw_only=True):
    width: Count
    mlp_width: Count
    layers: Count
    heads: Count
    norm_eps: float
    activation: str
    patch_size: Count  # pixels along a patch's side
    merge_size: Count  # patches along the side of the square that becomes one token
    max_item_patches: Count  # in the largest encoder item, without any class token
    parameters: Annotated[int, Meta(ge=1)]  # connector included
    norm: Literal["layer", "rms"] = "layer"
    qkv_bias: bool = True
    native_resolution: bool = False  # an item is a whole image of any shape, not a square tile

    # CogVLM2
    marker_tokens: Index = 0  # learned embeddings around an item's own

    # InternVL
    qk_norm: bool = False  # across all heads
    transposed_tokens: bool = False  # a tile's tokens run down its columns

    # Qwen2.5-VL
    window_size: Count | None = None  # tokens along the side of an attention window
    unwindowed_layers: tuple[Index, ...] = ()
    positions_per_second: Amount | None = None  # of video; otherwise one for each item

    # Qwen3-VL
    position_table_size: Count | None = None  # rows, and columns, of learned positions
    deepstack_layers: tuple[Index, ...] = ()  # their outputs go to the decoder's first layers

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"a vision width of {self.width} does not make {self.heads} heads")
        if self.native_resolution and self.width // self.heads % 4:
            raise ValueError("rotation by row and column needs vision heads of a multiple of 4")
        if any(layer >= self.layers for layer in self.deepstack_layers):
            raise ValueError(f"deepstack_visual_indexes must be below the depth, {self.layers}")

    @property
    def max_item_tokens(self) -> int:
        return self.max_item_patches // self.merge_size**2 + self.marker_tokens

    @property
    def feature_sets(self) -> int:
        """Of the decoder's width, for each token. The first is its embedding."""
        return 1 + len(self.deepstack_layers)


class ModelSpec(Struct, frozen=True, kw_only=True):
    family: str  # the key of its preprocessor and of its network
    decoder: DecoderSpec
    vision: VisionSpec | None = None
    stored_dtype: str = "bfloat16"
    quantization: QuantizationSpec | None = None

    @property
    def embedding_width(self) -> int:
        """Of what the encoder gives for each token."""
        return self.decoder.width * (self.vision.feature_sets if self.vision else 1)


def block_parameters(width: int, mlp_width: int, gated: bool = False) -> int:
    """In the matrices of a vision block."""
    return width * (4 * width + (3 if gated else 2) * mlp_width)
