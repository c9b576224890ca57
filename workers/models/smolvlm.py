"""SmolVLM and Idefics3: a SigLIP encoder on square tiles, and a pixel-shuffle connector."""

from torch import Tensor

from ...engine.specs import ModelSpec, VisionSpec
from ..layers import Linear, Stack, load_norm
from ..loading.weights import Weights
from .decoder import Decoder
from .network import Network
from .patches import CENTRED, Tiles
from .vision import Patches, TileEncoder, VisionLayer, VisionLayerNames

SIGLIP = VisionLayerNames(
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
)


class SmolVision(TileEncoder):
    def __init__(self, weights: Weights, spec: VisionSpec, decoder_width: int) -> None:
        self._ops = weights.ops
        tower, width = weights / "vision_model", spec.width
        positions = tower.load("embeddings.position_embedding.weight", spec.max_item_patches, width)
        self._tiles = Tiles(tower / "embeddings.patch_embedding", spec, CENTRED, positions)
        self.layers = Stack(
            (VisionLayer(tower / "encoder.layers" / i, spec, SIGLIP) for i in range(spec.layers)),
            weights.report_progress,
        )
        self._final_norm = load_norm(tower / "post_layernorm", "layer", width, spec.norm_eps)
        self._connector = Linear.load(
            weights / "connector.modality_projection",
            width * spec.merge_size**2,
            {"proj": decoder_width},
            "connector",
            bias=False,
        )

    def embed(self, items: list[Tensor]) -> Patches:
        return self._tiles.embed(items)

    def project(self, patches: Patches) -> Tensor:
        return self._connector(self._tiles.merge(self._ops.normalize(patches.x, self._final_norm)))


def load_smolvlm(weights: Weights, spec: ModelSpec) -> Network:
    assert spec.vision is not None
    return Network(
        Decoder(weights / "model.text_model", weights / "lm_head", spec.decoder),
        SmolVision(weights / "model", spec.vision, spec.decoder.width),
    )
