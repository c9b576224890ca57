"""What vision encoders share: their interface, and the transformer layer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor

from ...engine.specs import VisionSpec
from ...kernels.ops import Norm
from ..layers import Linear, Stack, load_norm
from ..loading.weights import Weights
from .pieces import Pieces, finish, map_rows, row_ranges

MIN_PIECE_QUERIES = 1024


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
        self._row_flops = 2 * spec.layer_parameters / spec.layers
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

    def __call__(self, patches: Patches, piece_flops: float = math.inf) -> Pieces[None]:
        """Updates `patches.x` in place. Only a batch of one item may be given `piece_flops`."""
        x, width = patches.x, patches.x.shape[1]
        qkv = yield from map_rows(
            partial(self._project, patches), len(x), 6 * width**2, piece_flops
        )
        q, k, v = qkv.unflatten(1, (3, self._heads, -1)).unbind(1)
        attended = yield from self._attend(q, k, v, patches.bounds, piece_flops)
        del qkv, q, k, v
        for rows in row_ranges(len(x), row_flops := self._row_flops - 6 * width**2, piece_flops):
            self._finish(x[rows], attended[rows])
            yield (rows.stop - rows.start) * row_flops

    def _project(self, patches: Patches, rows: slice) -> Tensor:
        """The queries, keys and values of some patches: [rows, 3 * width]."""
        qkv = self._qkv(patches.x[rows])
        for index, each in enumerate(qkv.chunk(3, dim=1)[:2]):
            if self._qk_norms:
                each.copy_(self._ops.normalize(each, self._qk_norms[index]))
            if patches.cos_sin:
                cos, sin = patches.cos_sin
                self._ops.apply_rope(each.unflatten(1, (self._heads, -1)), cos[rows], sin[rows])
        return qkv

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, piece_flops: float
    ) -> Pieces[Tensor]:
        (count, heads, dim), runs = q.shape, len(bounds) - 1
        query_flops = 4 * count / runs * heads * dim
        if runs > 1 or count * query_flops <= piece_flops:  # several runs are small windows
            attended = self._ops.attention(q, k, v, bounds)
            yield count * query_flops
            return attended
        # A piece reads all the keys of its heads, so it takes many queries before many heads.
        group = heads if piece_flops >= MIN_PIECE_QUERIES * query_flops else 1
        query_flops *= group / heads
        for first in range(0, heads, group):
            some = slice(first, first + group)
            for rows in row_ranges(count, query_flops, piece_flops):
                attended = self._ops.attention(q[rows, some], k[:, some], v[:, some], bounds)
                q[rows, some] = attended.unflatten(1, (group, dim))  # they are not needed again
                yield (rows.stop - rows.start) * query_flops
        return q.flatten(1)

    def _finish(self, x: Tensor, attended: Tensor) -> None:
        """Adds the attention's output to x, and then the MLP's."""
        self._output(attended, residual=x)
        self._down(self._up(x), residual=x)


class VisionEncoder(ABC):
    def __call__(self, items: list[Tensor]) -> Tensor:
        return finish(self.encode(items, math.inf))

    @abstractmethod
    def encode(self, items: list[Tensor], piece_flops: float) -> Pieces[Tensor]:
        """From items of uint8 [frames, height, width, 3] to their features, in order.

        Those are [tokens, feature sets * decoder width].
        """


class TileEncoder(VisionEncoder):
    """An encoder whose items have one size, so that only its layers need to pause."""

    layers: Stack[VisionLayer]

    def encode(self, items: list[Tensor], piece_flops: float) -> Pieces[Tensor]:
        patches = self.embed(items)
        for layer in self.layers:
            yield from layer(patches, piece_flops)
        return self.project(patches)

    @abstractmethod
    def embed(self, items: list[Tensor]) -> Patches:
        """The first layer's input."""

    @abstractmethod
    def project(self, patches: Patches) -> Tensor:
        """The features, from the last layer's output."""
