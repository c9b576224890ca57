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


class SmolVision(TileEncoder):
    def __init__(self, weights: Weights, spec: VisionSpec, decoder_width: int) -> None:
        self._ops, self._scale = weights.ops, residual_scale(weights)
        tower, width = weights / "vision_model", spec.width
        positions = tower.load("embeddings.position_embedding.weight", spec.max_item_patches, width)
        self._tiles = Tiles(tower / "embeddings.patch_embedding", spec, CENTRED, positions)
        self.layers = Stack(
            (VisionLayer(tower / "encoder.layers" / i, spec, SIGLIP) for i in range(spec.layers)),
            weights.report_progress,
        )
        self._final_norm = load_residual_norm(
            tower / "post_layernorm", "layer", width, spec.norm_eps
        )
        self._connector = Linear.load(
            weights / "connector.modality_projection",
            width * spec.merge_size**2,
            {"proj": decoder_width},
            "connector",
            bias=False,
        )

    def embed(self, items: list[Tensor]) -> Tensor:
        return self._tiles.embed(items).mul_(self._scale)

    def project(self, x: Tensor) -> Tensor:
        return self._connector(self._tiles.merge(self._ops.normalize(x, self._final_norm)))


def load_smolvlm(weights: Weights, spec: ModelSpec) -> Network:
    decoder = Decoder(weights / "model.text_model", weights / "lm_head", spec.decoder)
    if spec.vision is None:
        for module in ("model.vision_model", "model.connector"):
            (weights / module).skip_all()
        return Network(decoder)
    return Network(decoder, SmolVision(weights / "model", spec.vision, spec.decoder.width))
