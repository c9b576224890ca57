"""CogVLM2: an EVA encoder on one square image, and a decoder with an expert for its tokens."""

import numpy as np
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor

from ...engine.specs import DecoderSpec, ModelSpec, VisionSpec
from ..hardware.transfer import upload
from ..layers.linear import Linear, Stack, StepInputs, load_norm
from ..loading.weights import Weights
from .decoder import Decoder, DecoderNames, Expert
from .network import Network
from .patches import CLIP, Tiles, load_convolution
from .positions import collapsed_positions
from .vision import BlockNames, Patches, VisionBlock, VisionEncoder

CONNECTOR_NORM_EPS = 1e-5

EVA = BlockNames(
    norms=("input_layernorm", "post_attention_layernorm"),
    qkv=("attention.query_key_value",),
    output="attention.dense",
)


class PostNormBlock(VisionBlock):
    """Its norms, despite their names, act on each branch's output."""

    def __init__(self, weights: Weights, spec: VisionSpec) -> None:
        super().__init__(weights, spec, EVA, norm_inputs=False)

    def __call__(self, patches: Patches) -> None:
        patches.x += self._ops.normalize(self._output(self._attend(patches)), self._norms[0])
        patches.x += self._ops.normalize(self._down(self._up(patches.x)), self._norms[1])


class CogVision(VisionEncoder):
    def __init__(self, weights: Weights, spec: VisionSpec, decoder: DecoderSpec) -> None:
        self._ops = weights.ops
        self._tokens = spec.max_item_tokens - spec.marker_tokens
        embedding, width, size = weights / "patch_embedding", spec.width, spec.merge_size
        positions = embedding.load("position_embedding.weight", spec.max_item_patches + 1, width)
        class_token = embedding.load("cls_embedding", 1, width)
        self._tiles = Tiles(embedding / "proj", spec, CLIP, positions, class_token)
        self.blocks = Stack(
            weights / "transformer.layers", spec.layers, lambda block: PostNormBlock(block, spec)
        )
        self._merge = load_convolution(weights / "conv", width, width, size, size)
        connector, outputs, hidden = weights / "linear_proj", decoder.width, decoder.mlp_width
        self._widen = Linear.load(
            connector, width, {"linear_proj": outputs}, "connector", bias=False
        )
        self._norm = load_norm(connector / "norm1", "layer", outputs, CONNECTOR_NORM_EPS)
        gate_up = {"gate_proj": hidden, "dense_h_to_4h": hidden}
        self._gate_up = Linear.load(
            connector, outputs, gate_up, "connector", bias=False, activation="silu", gated=True
        )
        self._down = Linear.load(
            connector, hidden, {"dense_4h_to_h": outputs}, "connector", bias=False
        )
        self._markers = [weights.load(name, 1, 1, outputs) for name in ("boi", "eoi")]

    def embed(self, items: list[Tensor]) -> Patches:
        return self._tiles.embed(items)

    def project(self, patches: Patches) -> Tensor:
        x = self._widen(self._merge(self._tiles.merge(patches.x)))
        x = self._down(self._gate_up(F.gelu(self._ops.normalize(x, self._norm))))
        images = x.unflatten(0, (-1, self._tokens))
        begin, end = (marker.expand(len(images), -1, -1) for marker in self._markers)
        return torch.cat([begin, images, end], dim=1).flatten(0, 1)


class TwoExpertDecoder(Decoder):
    """An image's tokens, all but its last, go through linear layers of their own."""

    def __init__(self, body: Weights, head: Weights, spec: DecoderSpec) -> None:
        super().__init__(body, head, spec, _expert_names("language"))
        biased, names = replace(spec, qkv_bias=True), _expert_names("vision")
        self._vision_experts = [
            Expert(body / "layers" / layer, biased, names) for layer in range(spec.layers)
        ]

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        is_vision = np.zeros(len(x), bool)
        for media in step.media:
            is_vision[media.rows.start : media.rows.stop - media.ends_item] = True
        if not is_vision.any():
            return super().__call__(x, step)

        # Each expert keeps its tokens through all the layers. They meet only to attend.
        groups = [rows for rows in map(np.flatnonzero, (is_vision, ~is_vision)) if len(rows)]
        places = [upload(rows, x.device) for rows in groups]
        states = [x[rows] for rows in places]
        for block, vision_expert in zip(self.blocks, self._vision_experts, strict=True):
            experts = (vision_expert, block.expert)[: len(states)]
            qkv = [expert.qkv(state) for expert, state in zip(experts, states, strict=True)]
            attended = block.attention(_interleave(qkv, places), step)
            states = [
                expert.finish(state, attended[rows])
                for expert, state, rows in zip(experts, states, places, strict=True)
            ]
        return _interleave(states, places)


def _expert_names(kind: str) -> DecoderNames:
    return DecoderNames(
        qkv=(f"self_attn.{kind}_expert_query_key_value",),
        output=f"self_attn.{kind}_expert_dense",
        gate_up=(f"mlp.{kind}_mlp.gate_proj", f"mlp.{kind}_mlp.up_proj"),
        down=f"mlp.{kind}_mlp.down_proj",
    )


def _interleave(parts: list[Tensor], places: list[Tensor]) -> Tensor:
    whole = parts[0].new_empty(sum(map(len, parts)), parts[0].shape[1])
    for part, rows in zip(parts, places, strict=True):
        whole.index_copy_(0, rows, part)
    return whole


def load_cogvlm2(weights: Weights, spec: ModelSpec) -> Network:
    assert spec.vision is not None
    return Network(
        TwoExpertDecoder(weights / "model", weights / "lm_head", spec.decoder),
        CogVision(weights / "model.vision", spec.vision, spec.decoder),
        collapsed_positions,
    )
