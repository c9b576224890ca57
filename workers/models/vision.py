"""What vision encoders share: their interface, and the transformer layer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ...engine.protocol import EncoderItem
from ...engine.specs import VisionSpec
from ...kernels.ops import Norm, Ops
from ..hardware.transfer import upload
from ..layers import Linear, Part, Stack, load_norm
from ..loading.weights import Weights
from ..ranks import ALONE, Ranks
from .pieces import Pieces, finish, map_rows, row_ranges
from .row_share import RowShare, Runs

MIN_PIECE_QUERIES = 1024
# Encoders that were trained in bfloat16 have a few activations beyond float16's 65,504.
FLOAT16_RESIDUAL_SCALE = 2**-4


def residual_scale(weights: Weights) -> float:
    """The factor on all that is added to the residual stream, which its norms then cancel."""
    return FLOAT16_RESIDUAL_SCALE if weights.ops.dtype == torch.float16 else 1


def load_residual_norm(
    weights: Weights, kind: Literal["rms", "layer"], width: int, eps: float
) -> Norm:
    """A norm whose input has the factor `residual_scale`."""
    return load_norm(weights, kind, width, eps * residual_scale(weights) ** 2)


@dataclass(slots=True)
class Patches:
    """The hidden states of a batch of encoder items, between two layers."""

    x: Tensor  # [patches, width]
    share: RowShare  # which of the batch's patches those are
    runs: Runs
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


class QkNorm:
    """RMSNorms of the queries and of the keys, each across the heads of all ranks."""

    def __init__(
        self, weights: Weights, spec: VisionSpec, names: Sequence[str], channels: range
    ) -> None:
        self._ops, self._ranks, self._spec = weights.ops, weights.ranks, spec
        self._norms = [
            load_norm(weights / name, "rms", spec.width, spec.norm_eps) for name in names
        ]
        self._channels = slice(channels.start, channels.stop)

    def __call__(self, qk: Tensor) -> None:
        """Normalises [patches, 2, this rank's channels] in place."""
        if self._ranks.size == 1:
            for each, norm in zip(qk.unbind(1), self._norms, strict=True):
                each.copy_(self._ops.normalize(each, norm))
            return
        lengths = torch.linalg.vector_norm(qk, dim=2, keepdim=True, dtype=torch.float32)
        squares = self._ranks.all_reduce(lengths.square_())
        qk *= (squares / self._spec.width + self._spec.norm_eps).rsqrt_()
        for each, norm in zip(qk.unbind(1), self._norms, strict=True):
            each.mul_(norm.weight[self._channels])


def attend_in_pieces(
    ops: Ops[Any, Any], qkv: Sequence[Tensor], runs: Runs, keys: int, heads: int, piece_flops: float
) -> Pieces[Tensor]:
    """`Ops.attention`, which may overwrite q.

    Pieces are priced by the `keys` of all ranks, and the most `heads` on one.
    """
    (q, k, v), bounds = qkv, runs.bounds
    count, dim = len(q), q.shape[2]
    query_flops = 4 * keys / runs.total * heads * dim
    if runs.total > 1 or count * query_flops <= piece_flops:  # several runs are small windows
        attended = ops.attention(q, k, v, bounds)
        yield count * query_flops
        return attended
    # A piece reads all the keys of its heads, so it takes many queries before many heads.
    group = heads if piece_flops >= MIN_PIECE_QUERIES * query_flops else 1
    query_flops *= group / heads
    for first in range(0, heads, group):
        some = slice(first, first + group)
        for rows in row_ranges(count, query_flops, piece_flops):
            if first < q.shape[1]:  # this rank may have one head fewer
                attended = ops.attention(q[rows, some], k[:, some], v[:, some], bounds)
                q[rows, some] = attended.unflatten(1, (-1, dim))  # they are not needed again
            yield (rows.stop - rows.start) * query_flops
    return q.flatten(1)


class PausableLayer(ABC):
    """A transformer layer that runs in pieces. If the spec has shards, it is split by head."""

    def __init__(self, weights: Weights, spec: VisionSpec) -> None:
        self._ops = weights.ops
        self._head_dim = spec.head_dim
        # Pieces are sized and priced by rank 0's shard, which is the largest.
        self._most_heads = len(spec.shard(0).attention) // spec.head_dim
        self._qkv_flops = 6 * spec.width * len(spec.shard(0).attention)
        self._finish_flops = 2 * spec.shard_parameters(0) / spec.layers - self._qkv_flops

    def __call__(self, patches: Patches, piece_flops: float = math.inf) -> Pieces[None]:
        """Updates `patches.x` in place. Only a batch of one item may be given `piece_flops`."""
        x = patches.x
        qkv = yield from map_rows(
            partial(self._project, patches), len(x), self._qkv_flops, piece_flops
        )
        attended = yield from self._attend(qkv, patches, piece_flops)
        del qkv
        for rows in row_ranges(len(x), self._finish_flops, piece_flops):
            self._finish(x[rows], attended[rows])
            yield (rows.stop - rows.start) * self._finish_flops

    def _attend(self, qkv: Tensor, patches: Patches, piece_flops: float) -> Pieces[Tensor]:
        runs, share, kv = patches.runs, patches.share, qkv[:, 1:]
        whole = qkv[:, 0], *(share.gather(kv) if runs.total == 1 else kv).unbind(1)
        return attend_in_pieces(self._ops, whole, runs, share.total, self._most_heads, piece_flops)

    @abstractmethod
    def _project(self, patches: Patches, rows: slice) -> Tensor:
        """The queries, keys and values of some patches: [rows, 3, heads, head size]."""

    @abstractmethod
    def _finish(self, x: Tensor, attended: Tensor) -> None:
        """Adds the attention's output to x, and then the MLP's."""


class VisionLayer(PausableLayer):
    """The usual pre-norm layer."""

    def __init__(
        self, weights: Weights, spec: VisionSpec, names: VisionLayerNames, pre_norm: bool = True
    ) -> None:
        super().__init__(weights, spec)
        if spec.shards == 1:
            weights = replace(weights, ranks=ALONE)
        width, shard = spec.width, spec.shard(weights.ranks.rank)
        self._norms = [
            load_residual_norm(weights / name, spec.norm, width, spec.norm_eps)
            for name in names.norms
        ]
        self._qk_norm = (
            QkNorm(weights, spec, names.qk_norms, shard.attention) if spec.qk_norm else None
        )
        first, second = self._norms if pre_norm else (None, None)
        load = partial(Linear.load, weights, role="vision", bias=True)
        load_branch_output = partial(load, scale=residual_scale(weights))
        stored = 3 * width // len(names.qkv)
        qkv = [
            Part(name, stored, range(at + shard.attention.start, at + shard.attention.stop))
            for name in names.qkv
            for at in range(0, stored, width)
        ]
        self._qkv = load(width, qkv, bias=spec.qkv_bias, norm=first)
        self._output = load_branch_output(width, {names.output: width}, input_shard=shard.attention)
        up = [Part(name, spec.mlp_width, shard.mlp) for name in names.up]
        self._up = load(width, up, norm=second, activation=spec.activation, gated=spec.gated_mlp)
        self._down = load_branch_output(spec.mlp_width, {names.down: width}, input_shard=shard.mlp)

    def _project(self, patches: Patches, rows: slice) -> Tensor:
        qkv = self._qkv(patches.x[rows]).unflatten(1, (3, -1, self._head_dim))
        if self._qk_norm:
            self._qk_norm(qkv[:, :2].flatten(2))
        if patches.cos_sin:
            cos, sin = patches.cos_sin
            for each in qkv.unbind(1)[:2]:
                self._ops.apply_rope(each, cos[rows], sin[rows])
        return qkv

    def _finish(self, x: Tensor, attended: Tensor) -> None:
        # Only rank 0 adds in place.
        x.copy_(self._output(attended, residual=x))
        x.copy_(self._down(self._up(x), residual=x))


class VisionEncoder(ABC):
    def upload(self, item: EncoderItem, device: torch.device) -> Any:
        """An item as `encode` takes it."""
        return upload(item.pixels, device, torch.uint8)

    def item_of(self, pixels: np.ndarray) -> EncoderItem:
        """For the profiling run, from a square image that is as large as the spec allows."""
        return EncoderItem(b"", pixels, 0, 0)

    def __call__(self, items: list[Any], ranks: Ranks = ALONE) -> Tensor:
        return finish(self.encode(items, math.inf, ranks))

    @abstractmethod
    def encode(self, items: list[Any], piece_flops: float, ranks: Ranks = ALONE) -> Pieces[Tensor]:
        """From items of uint8 [frames, height, width, 3] to their features, in order.

        Those are [tokens, feature sets * decoder width]. Several `ranks`, which must each hold the
        whole encoder, divide the patches of a single item, and all get its features.
        """


class TileEncoder(VisionEncoder):
    """An encoder whose items have one size, so that only its layers need to pause."""

    layers: Stack[VisionLayer]

    def encode(
        self, items: list[Tensor], piece_flops: float, ranks: Ranks = ALONE
    ) -> Pieces[Tensor]:
        x = self.embed(items)
        share = RowShare(ranks, np.arange(len(x) + 1))
        starts = np.arange(0, len(x) + 1, len(x) // len(items))
        patches = Patches(x := share.take(x), share, share.runs(starts, x.device))
        for layer in self.layers:
            yield from layer(patches, piece_flops)
        return self.project(share.gather(x))

    @abstractmethod
    def embed(self, items: list[Tensor]) -> Tensor:
        """The first layer's input."""

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """The features, from the last layer's output."""
