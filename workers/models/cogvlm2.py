"""CogVLM2: an EVA encoder on one square image, and a decoder with two sets of linear layers.

Image tokens go through the second set, which the checkpoint calls the "vision expert".
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor

from ...engine.specs import AttentionSpec, DecoderSpec, DenseMlpSpec, ModelSpec, VisionSpec
from ...engine.specs.decoder import PerModalityAttentionSpec, PerModalityMlpSpec
from ..hardware.transfer import upload
from ..layers import Linear, Stack, StepInputs, load_norm
from ..layers.attention import PagedAttention, load_output, load_qkv
from ..layers.half import DecoderNames, Half
from ..layers.mlp import DenseMlp
from ..loading.weights import Weights
from .decoder import Decoder, HalfClasses
from .network import Network
from .patches import CLIP, Tiles, load_convolution
from .positions import collapsed_positions
from .vision import TileEncoder, VisionLayer, VisionLayerNames

CONNECTOR_NORM_EPS = 1e-5
TEXT = 1  # in each list by modality, the image's entry comes first

EVA = VisionLayerNames(
    norms=("input_layernorm", "post_attention_layernorm"),
    qkv=("attention.query_key_value",),
    output="attention.dense",
)
IMAGE_NAMES, TEXT_NAMES = (
    DecoderNames(
        qkv=(f"self_attn.{modality}_expert_query_key_value",),
        output=f"self_attn.{modality}_expert_dense",
        gate_up=(f"mlp.{modality}_mlp.gate_proj", f"mlp.{modality}_mlp.up_proj"),
        down=f"mlp.{modality}_mlp.down_proj",
    )
    for modality in ("vision", "language")
)


class PostNormLayer(VisionLayer):
    """Its norms, despite their names, act on each branch's output, and cancel its scale there."""

    def __init__(self, weights: Weights, spec: VisionSpec) -> None:
        super().__init__(weights, spec, EVA, pre_norm=False)

    def _finish(self, x: Tensor, attended: Tensor) -> None:
        x += self._ops.normalize(self._output(attended), self._norms[0])
        x += self._ops.normalize(self._down(self._up(x)), self._norms[1])


class CogVision(TileEncoder):
    def __init__(self, weights: Weights, spec: VisionSpec, decoder: DecoderSpec) -> None:
        self._ops = weights.ops
        self._tokens = spec.max_item_tokens - spec.marker_tokens
        embedding, width, size = weights / "patch_embedding", spec.width, spec.merge_size
        positions = embedding.load("position_embedding.weight", spec.max_item_patches + 1, width)
        class_token = embedding.load("cls_embedding", 1, width)
        self._tiles = Tiles(embedding / "proj", spec, CLIP, positions, class_token)
        self.layers = Stack(
            (PostNormLayer(weights / "transformer.layers" / i, spec) for i in range(spec.layers)),
            weights.report_progress,
        )
        self._merge = load_convolution(weights / "conv", width, width, size, size)
        connector, outputs = weights / "linear_proj", decoder.width
        mlp = decoder.layers[0].mlp
        assert isinstance(mlp, DenseMlpSpec)
        hidden = mlp.intermediate_width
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

    def embed(self, items: list[Tensor]) -> Tensor:
        return self._tiles.embed(items)

    def project(self, x: Tensor) -> Tensor:
        x = self._widen(self._merge(self._tiles.merge(x)))
        x = self._down(self._gate_up(F.gelu(self._ops.normalize(x, self._norm))))
        images = x.unflatten(0, (-1, self._tokens))
        begin, end = (marker.expand(len(images), -1, -1) for marker in self._markers)
        return torch.cat([begin, images, end], dim=1).flatten(0, 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupedStep(StepInputs):
    """A step with image tokens, whose hidden states are grouped by modality."""

    groups: list[slice]  # the rows of the image tokens, then of the text tokens if there are any
    indices: list[Tensor]  # for each group, where its tokens are in the step's own order

    def ungroup(self, parts: list[Tensor]) -> Tensor:
        """Puts the rows of each group back in the step's order."""
        whole = parts[0].new_empty(sum(map(len, parts)), parts[0].shape[1])
        for part, indices in zip(parts, self.indices, strict=True):
            whole.index_copy_(0, indices, part)
        return whole


class PerModalityAttention(Half):
    """Image and text tokens have separate projections, and attend to each other."""

    def __init__(
        self, spec: AttentionSpec, index: int, layers: Weights, names: DecoderNames
    ) -> None:
        weights = layers / index
        self._attend = PagedAttention(weights, spec, names)
        self._qkv = [
            load_qkv(weights, replace(spec, qkv_bias=True), IMAGE_NAMES),
            load_qkv(weights, spec, names),
        ]
        self._output = [load_output(weights, spec, each) for each in (IMAGE_NAMES, names)]
        self.extra_kv_bytes = self._attend.extra_kv_bytes

    def allocate_cache(self, blocks: int, rows: int) -> None:
        self._attend.allocate_cache(blocks)

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        if not isinstance(step, GroupedStep):
            return self._output[TEXT](self._attend(self._qkv[TEXT](x), step), residual=x)
        qkv = [self._qkv[modality](x[rows]) for modality, rows in enumerate(step.groups)]
        attended = self._attend(step.ungroup(qkv), step)
        for modality, rows in enumerate(step.groups):
            x[rows] = self._output[modality](attended[step.indices[modality]], residual=x[rows])
        return x


class PerModalityMlp(Half):
    def __init__(
        self, spec: DenseMlpSpec, index: int, layers: Weights, names: DecoderNames
    ) -> None:
        self._mlps = [DenseMlp(spec, index, layers, each) for each in (IMAGE_NAMES, names)]

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        if not isinstance(step, GroupedStep):
            return self._mlps[TEXT](x, step)
        for modality, rows in enumerate(step.groups):
            x[rows] = self._mlps[modality](x[rows], step)
        return x


class PerModalityDecoder(Decoder):
    """Groups a step's tokens by modality once, so that each linear layer runs on a slice."""

    HALVES: ClassVar[HalfClasses] = {
        PerModalityAttentionSpec: PerModalityAttention,
        PerModalityMlpSpec: PerModalityMlp,
    }

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        is_image = np.zeros(len(x), bool)
        for media in step.media:  # an image's last token counts as text
            is_image[media.rows.start : media.rows.stop - media.ends_item] = True
        if not (count := int(is_image.sum())):
            return super().__call__(x, step)
        order = upload(np.argsort(~is_image, kind="stable"), x.device)
        groups = [slice(count), slice(count, None)] if count < len(x) else [slice(count)]
        indices = [order[rows] for rows in groups]
        grouped = GroupedStep(step.cos_sin, step.batch, step.media, groups=groups, indices=indices)
        return x.index_copy_(0, order, super().__call__(x[order], grouped))


def load_cogvlm2(weights: Weights, spec: ModelSpec) -> Network:
    decoder = PerModalityDecoder(weights / "model", weights / "lm_head", spec.decoder, TEXT_NAMES)
    tower = weights / "model.vision"
    if spec.vision is None:
        tower.skip_all()
        return Network(decoder)
    vision = CogVision(tower, spec.vision, spec.decoder)
    return Network(decoder, vision, collapsed_positions, records_media=False)
