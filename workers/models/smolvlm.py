"""SmolVLM and Idefics3: a SigLIP encoder on square tiles, and a pixel-shuffle connector."""

from torch import Tensor

from ...engine.specs import ModelSpec, VisionSpec
from ..layers import Linear, Stack
from ..loading.weights import Weights
from .decoder import Decoder
from .network import Network
from .patches import CENTRED, Tiles
from .vision import TileEncoder, VisionLayer, VisionLayerNames, load_residual_norm, residual_scale

SIGLIP = VisionLayerNames(
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
)


class Siglip(TileEncoder):
    def __init__(self, tower: Weights, spec: VisionSpec) -> None:
        self._ops, self._scale, width = tower.ops, residual_scale(tower), spec.width
        positions = tower.load("embeddings.position_embedding.weight", spec.max_item_patches, width)
        self._tiles = Tiles(tower / "embeddings.patch_embedding", spec, CENTRED, positions)
        self.layers = Stack(
            (VisionLayer(tower / "encoder.layers" / i, spec, SIGLIP) for i in range(spec.layers)),
            tower.report_progress,
        )
        self._final_norm = load_residual_norm(
            tower / "post_layernorm", "layer", width, spec.norm_eps
        )

    def embed(self, items: list[Tensor]) -> Tensor:
        return self._tiles.embed(items).mul_(self._scale)

    def merged(self, x: Tensor) -> Tensor:
        """The normalised patches of each token, side by side."""
        return self._tiles.merge(self._ops.normalize(x, self._final_norm))


class SmolVision(Siglip):
    def __init__(self, weights: Weights, spec: VisionSpec, decoder_width: int) -> None:
        super().__init__(weights / "vision_model", spec)
        self._connector = Linear.load(
            weights / "connector.modality_projection",
            spec.width * spec.merge_size**2,
            {"proj": decoder_width},
            "connector",
            bias=False,
        )

    def project(self, x: Tensor) -> Tensor:
        return self._connector(self.merged(x))


def load_smolvlm(weights: Weights, spec: ModelSpec) -> Network:
    decoder = Decoder(weights / "model.text_model", weights / "lm_head", spec.decoder)
    if spec.vision is None:
        for module in ("model.vision_model", "model.connector"):
            (weights / module).skip_all()
        return Network(decoder)
    return Network(decoder, SmolVision(weights / "model", spec.vision, spec.decoder.width))
