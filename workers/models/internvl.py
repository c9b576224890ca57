"""InternVL: InternViT on square tiles, an MLP connector, and one of several decoders."""

import math
from dataclasses import dataclass

from torch import Tensor

from ...engine.specs import DecoderSpec, ModelSpec, VisionSpec
from ..layers import Linear, Stack
from ..layers.half import DecoderNames
from ..loading.weights import Weights
from .decoder import Decoder
from .network import Network, find_prefix
from .patches import IMAGENET, Tiles
from .vision import TileEncoder, VisionLayer, VisionLayerNames, load_residual_norm, residual_scale

CONNECTOR_NORM_EPS = 1e-5

INTERNLM2 = DecoderNames(
    embedding="tok_embeddings",
    attention_norm="attention_norm",
    qkv=("attention.wqkv",),
    qkv_by_kv_head=True,
    output="attention.wo",
    mlp_norm="ffn_norm",
    gate_up=("feed_forward.w1", "feed_forward.w3"),
    down="feed_forward.w2",
)


@dataclass(frozen=True)
class EncoderNames:
    class_token: str
    positions: str
    convolution: str
    layers: str
    layer: VisionLayerNames
    layer_scales: tuple[str, str]
    connector: tuple[str, str, str]  # a norm and two linear layers


ORIGINAL = EncoderNames(
    class_token="vision_model.embeddings.class_embedding",
    positions="vision_model.embeddings.position_embedding",
    convolution="vision_model.embeddings.patch_embedding",
    layers="vision_model.encoder.layers",
    layer=VisionLayerNames(),
    layer_scales=("ls1", "ls2"),
    connector=("mlp1.0", "mlp1.1", "mlp1.3"),
)
TRANSFORMERS = EncoderNames(
    class_token="vision_tower.embeddings.cls_token",
    positions="vision_tower.embeddings.position_embeddings",
    convolution="vision_tower.embeddings.patch_embeddings.projection",
    layers="vision_tower.encoder.layer",
    layer=VisionLayerNames(
        norms=("layernorm_before", "layernorm_after"),
        qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        qk_norms=("attention.q_norm", "attention.k_norm"),
        output="attention.projection_layer",
    ),
    layer_scales=("lambda_1", "lambda_2"),
    connector=(
        "multi_modal_projector.layer_norm",
        "multi_modal_projector.linear_1",
        "multi_modal_projector.linear_2",
    ),
)


class InternLayer(VisionLayer):
    """Has LayerScale: each branch's output is scaled by channel before the residual add."""

    def __init__(self, weights: Weights, spec: VisionSpec, names: EncoderNames) -> None:
        super().__init__(weights, spec, names.layer)
        self._scales = [weights.load(name, spec.width) for name in names.layer_scales]

    def _finish(self, x: Tensor, attended: Tensor) -> None:
        x.addcmul_(self._output(attended), self._scales[0])
        x.addcmul_(self._down(self._up(x)), self._scales[1])


class InternVision(TileEncoder):
    def __init__(
        self, weights: Weights, spec: VisionSpec, decoder_width: int, names: EncoderNames
    ) -> None:
        self._spec, self._scale = spec, residual_scale(weights)
        positions = weights.load(names.positions, 1, spec.max_item_patches + 1, spec.width)
        class_token = weights.load(names.class_token, 1, 1, spec.width)
        self._tiles = Tiles(weights / names.convolution, spec, IMAGENET, positions, class_token)
        self.layers = Stack(
            (InternLayer(weights / names.layers / i, spec, names) for i in range(spec.layers)),
            weights.report_progress,
        )
        norm, up, down = names.connector
        merged = spec.width * spec.merge_size**2
        self._up = Linear.load(
            weights,
            merged,
            {up: decoder_width},
            "connector",
            bias=True,
            norm=load_residual_norm(weights / norm, "layer", merged, CONNECTOR_NORM_EPS),
            activation="gelu",
        )
        self._down = Linear.load(
            weights, decoder_width, {down: decoder_width}, "connector", bias=True
        )

    def embed(self, items: list[Tensor]) -> Tensor:
        return self._tiles.embed(items).mul_(self._scale)

    def project(self, x: Tensor) -> Tensor:
        x = self._tiles.merge(x)
        if self._spec.transposed_tokens:
            side = math.isqrt(self._spec.max_item_tokens)
            x = x.unflatten(0, (-1, side, side)).transpose(1, 2).flatten(0, 2)
        return self._down(self._up(x))


def load_internvl(weights: Weights, spec: ModelSpec) -> Network:
    root = find_prefix(weights, TRANSFORMERS.class_token, "", "model")
    names = TRANSFORMERS if TRANSFORMERS.class_token in root else ORIGINAL
    decoder = _load_decoder(weights, spec.decoder)
    if spec.vision is None:
        for name in (names.layers, names.connector[0]):
            (root / name.partition(".")[0]).skip_all()
        return Network(decoder)
    return Network(decoder, InternVision(root, spec.vision, spec.decoder.width, names))


def _load_decoder(weights: Weights, spec: DecoderSpec) -> Decoder:
    if "model.language_model.norm.weight" in weights:
        return Decoder(weights / "model.language_model", weights / "lm_head", spec)
    model = weights / "language_model"
    if "model.layers.0.attention_norm.weight" in model:
        return Decoder(model / "model", model / "output", spec, INTERNLM2)
    return Decoder(model / "model", model / "lm_head", spec)
