"""What vision encoders share: their interface, and the transformer layer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from ...engine.specs import VisionSpec
from ...kernels.ops import Norm
from ..layers import Linear, Stack, load_norm
from ..loading.weights import Weights


@dataclass(slots=True)
class Patches:
    """The hidden states of a batch of encoder items, between two layers."""

    x: Tensor  # [patches, width]
    bounds: Tensor  # int32, like cu_seqlens: patches attend within each bounds[i : i + 2]
    cos_sin: tuple[Tensor, Tensor] | None = None  # for RoPE, each [patches, head size / 2]


@dataclass(frozen=True)
class VisionLayerNames:
    """Where a checkpoint keeps a vision layer's tensors."""

    norms: tuple[str, str] = ("norm1", "norm2")  # of the attention and of the MLP
    qkv: Sequence[str] = ("attn.qkv",)  # fused, or three tensors
    qk_norms: tuple[str, str] = ("attn.q_norm", "attn.k_norm")
    output: str = "attn.proj"
    up: Sequence[str] = ("mlp.fc1",)  # for a gated MLP, the gate comes first
    down: str = "mlp.fc2"


class VisionLayer:
    """A pre-norm transformer layer."""

    def __init__(
        self, weights: Weights, spec: VisionSpec, names: VisionLayerNames, pre_norm: bool = True
    ) -> None:
        self._ops = weights.ops
        self._heads = spec.heads
        width = spec.width

        def load_norms(norm_names: Sequence[str], kind: Literal["rms", "layer"]) -> list[Norm]:
            return [load_norm(weights / name, kind, width, spec.norm_eps) for name in norm_names]

        self._norms = load_norms(names.norms, spec.norm)
        self._qk_norms = load_norms(names.qk_norms, "rms") if spec.qk_norm else None
        first, second = self._norms if pre_norm else (None, None)
        qkv = dict.fromkeys(names.qkv, 3 * width // len(names.qkv))
        self._qkv = Linear.load(weights, width, qkv, "vision", bias=spec.qkv_bias, norm=first)
        self._output = Linear.load(weights, width, {names.output: width}, "vision", bias=True)
        self._up = Linear.load(
            weights,
            width,
            dict.fromkeys(names.up, spec.mlp_width),
            "vision",
            bias=True,
            norm=second,
            activation=spec.activation,
            gated=spec.gated_mlp,
        )
        self._down = Linear.load(weights, spec.mlp_width, {names.down: width}, "vision", bias=True)

    def __call__(self, patches: Patches) -> None:
        x = self._output(self._attend(patches), residual=patches.x)
        patches.x = self._down(self._up(x), residual=x)

    def _attend(self, patches: Patches) -> Tensor:
        q, k, v = self._qkv(patches.x).chunk(3, dim=1)
        if self._qk_norms:
            q, k = map(self._ops.normalize, (q, k), self._qk_norms)
        q, k, v = (x.unflatten(1, (self._heads, -1)) for x in (q, k, v))
        if patches.cos_sin:
            self._ops.apply_rope(q, *patches.cos_sin)
            self._ops.apply_rope(k, *patches.cos_sin)
        return self._ops.attention(q, k, v, patches.bounds)


class VisionEncoder(ABC):
    """Has three stages, so that a large image can be run a few layers at a time."""

    layers: Stack[VisionLayer]

    @abstractmethod
    def embed(self, items: list[Tensor]) -> Patches:
        """The first layer's input, from items of uint8 [frames, height, width, 3]."""

    def advance(self, patches: Patches, start_layer: int, stop_layer: int) -> None:
        for layer in self.layers.between(start_layer, stop_layer):
            layer(patches)

    @abstractmethod
    def project(self, patches: Patches) -> Tensor:
        """The features of all the items, in order: [tokens, feature sets * decoder width]."""
