"""Gemma 3: a SigLIP encoder on one square image, whose patches are averaged into tokens."""

from torch import Tensor

from ...engine.specs import ModelSpec, VisionSpec
from ...kernels.ops import LinearSpec
from ..layers import Linear
from ..layers.half import DecoderNames
from ..loading.weights import Weights
from .decoder import Decoder
from .network import Network, find_prefix
from .smolvlm import Siglip

NAMES = DecoderNames(mlp_norm="pre_feedforward_layernorm", norms_from_zero=True)
TOWERS = ("vision_tower", "model.vision_tower")
PROJECTORS = ("multi_modal_projector", "model.multi_modal_projector")


class Gemma3Vision(Siglip):
    def __init__(self, weights: Weights, spec: VisionSpec, decoder_width: int) -> None:
        towers = (name + inner for name in TOWERS for inner in (".vision_model", ""))
        super().__init__(find_prefix(weights, "post_layernorm.weight", *towers), spec)
        projector = find_prefix(weights, "mm_input_projection_weight", *PROJECTORS)
        matrix = projector.read("mm_input_projection_weight", spec.width, decoder_width).T
        norm = NAMES.load_norm(projector / "mm_soft_emb_norm", spec.width, spec.norm_eps)
        self._connector = Linear(weights, LinearSpec(matrix.contiguous(), None, "connector"), norm)
        self._width = spec.width

    def project(self, x: Tensor) -> Tensor:
        return self._connector(self.merged(x).unflatten(1, (-1, self._width)).mean(1))


def load_gemma3(weights: Weights, spec: ModelSpec) -> Network:
    bodies = ("language_model.model", "model.language_model", "model")
    body = find_prefix(weights, "norm.weight", *bodies)
    head = find_prefix(weights, "weight", "lm_head", "language_model.lm_head")
    decoder = Decoder(body, head, spec.decoder, NAMES)
    if spec.vision is None:
        for module in TOWERS + PROJECTORS:
            (weights / module).skip_all()
        return Network(decoder)
    return Network(decoder, Gemma3Vision(weights, spec.vision, spec.decoder.width))
