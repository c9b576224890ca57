"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5: a native-resolution vision encoder, and M-RoPE."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.specs import ModelSpec, VisionSpec
from ...engine.specs.qwen_vl import FRAMES_PER_ITEM, VISION_ROPE_BASE
from ..hardware.transfer import upload
from ..layers import Linear, Stack, StepInputs
from ..layers.half import DecoderNames
from ..layers.rotary import plain_frequencies
from ..loading.weights import Weights
from ..ranks import ALONE, Ranks
from .decoder import Decoder
from .network import Network, find_prefix
from .patches import CENTRED, CLIP, ImageNormalization, PixelNormalizer, load_convolution
from .pieces import Pieces, map_rows
from .positions import grid_positions
from .row_share import RowShare
from .vision import (
    Patches,
    VisionEncoder,
    VisionLayer,
    VisionLayerNames,
    load_residual_norm,
    residual_scale,
)

# On a CPU the patch embedding and the mergers are float32, and this much slower than int8 layers.
CONNECTOR_COST = 3


class Variant(NamedTuple):
    """What differs between the versions of Qwen-VL, beyond their specs."""

    layer: VisionLayerNames
    merger: tuple[str, str, str] = ("ln_q", "mlp.0", "mlp.2")  # a norm and two linear layers
    patch_bias: bool = False
    normalization: ImageNormalization = CLIP


QWEN3 = Variant(
    VisionLayerNames(up=("mlp.linear_fc1",), down="mlp.linear_fc2"),
    merger=("norm", "linear_fc1", "linear_fc2"),
    patch_bias=True,
    normalization=CENTRED,
)
VARIANTS = {
    "qwen2_vl": Variant(VisionLayerNames()),
    "qwen2_5_vl": Variant(
        VisionLayerNames(up=("mlp.gate_proj", "mlp.up_proj"), down="mlp.down_proj")
    ),
    "qwen3_5": QWEN3,
    "qwen3_vl": QWEN3,
}


class Merger:
    """The patch merger: an MLP that turns each square of patches into one token."""

    def __init__(
        self,
        weights: Weights,
        spec: VisionSpec,
        outputs: int,
        names: tuple[str, str, str],
        norm_after_merge: bool = False,
    ) -> None:
        norm, up, down = names
        self._ops = weights.ops
        self._merged = merged = spec.width * spec.merge_size**2
        self._flops = CONNECTOR_COST * 2 * merged * (merged + outputs)  # for each token
        self._norm_width = merged if norm_after_merge else spec.width
        self._norm = load_residual_norm(weights / norm, spec.norm, self._norm_width, spec.norm_eps)
        self._up = Linear.load(
            weights, merged, {up: merged}, "connector", bias=True, activation="gelu"
        )
        self._down = Linear.load(weights, merged, {down: outputs}, "connector", bias=True)

    def __call__(self, x: Tensor, piece_flops: float) -> Pieces[Tensor]:
        squares = x.view(-1, self._merged)
        return map_rows(
            lambda rows: self._merge(squares[rows]), len(squares), self._flops, piece_flops
        )

    def _merge(self, squares: Tensor) -> Tensor:
        x = self._ops.normalize(squares.view(-1, self._norm_width), self._norm)
        return self._down(self._up(x.view(-1, self._merged)))


class QwenVision(VisionEncoder):
    def __init__(
        self, weights: Weights, spec: VisionSpec, decoder_width: int, variant: Variant
    ) -> None:
        self._spec, self._device, self._scale = spec, weights.ops.device, residual_scale(weights)
        self._normalize = PixelNormalizer(weights, variant.normalization)
        kernel = (spec.width, 3, FRAMES_PER_ITEM, spec.patch_size, spec.patch_size)
        self._convolution = load_convolution(
            weights / "patch_embed.proj", *kernel, bias=variant.patch_bias
        )
        self._position_table = None
        if side := spec.position_table_size:
            table = weights.load("pos_embed.weight", side**2, spec.width).float()
            self._position_table = table.view(1, side, side, -1).permute(0, 3, 1, 2)
        self._frequencies = plain_frequencies(VISION_ROPE_BASE, spec.head_dim // 4).to(self._device)
        self.layers = Stack(
            (VisionLayer(weights / "blocks" / i, spec, variant.layer) for i in range(spec.layers)),
            weights.report_progress,
        )
        merger = partial(Merger, spec=spec, outputs=decoder_width, names=variant.merger)
        self._merger = merger(weights / "merger")
        self._deepstack_mergers = {
            layer: merger(weights / "deepstack_merger_list" / index, norm_after_merge=True)
            for index, layer in enumerate(spec.deepstack_layers)
        }

    def encode(
        self, items: list[Tensor], piece_flops: float, ranks: Ranks = ALONE
    ) -> Pieces[Tensor]:
        """Patches are sorted by item, by window, by token, and then within their token."""
        spec, device = self._spec, self._device
        grids = [
            (item.shape[1] // spec.patch_size, item.shape[2] // spec.patch_size) for item in items
        ]
        layouts = [_window_layout(*grid, spec.merge_size, spec.window_size) for grid in grids]
        item_starts = np.cumsum([0, *(rows * columns for rows, columns in grids)])
        window_starts = np.concatenate([[0], *(layout.window_sizes for layout in layouts)]).cumsum()
        token_starts = np.arange(0, item_starts[-1] + 1, spec.merge_size**2)
        share = RowShare(ranks, window_starts if spec.window_size else token_starts)
        item_runs, window_runs = share.runs(item_starts, device), share.runs(window_starts, device)
        coordinates = [share.take(upload(layout.coordinates, device)) for layout in layouts]

        x = yield from self._embed(items, grids, coordinates, piece_flops)
        angles = (torch.cat(coordinates)[:, :, None] * self._frequencies).flatten(1)
        patches, deepstack = Patches(x, share, item_runs, (angles.cos(), angles.sin())), []
        for index, layer in enumerate(self.layers):
            patches.runs = item_runs if index in spec.full_attention_layers else window_runs
            yield from layer(patches, piece_flops)
            if merger := self._deepstack_mergers.get(index):
                deepstack.append((yield from merger(x, piece_flops)))
        features = [(yield from self._merger(x, piece_flops)), *deepstack]

        firsts = item_starts[:-1] // spec.merge_size**2
        unsort = [layout.unsort + first for layout, first in zip(layouts, firsts, strict=True)]
        return share.gather(torch.cat(features, dim=1))[upload(np.concatenate(unsort), device)]

    def _embed(
        self,
        items: list[Tensor],
        grids: list[tuple[int, int]],
        coordinates: list[Tensor],
        piece_flops: float,
    ) -> Pieces[Tensor]:
        def convolve(rows: slice) -> Tensor:
            """The rows are part of a single item's, or else all of every item's."""
            chosen = (each[rows] for each in coordinates)
            return self._convolution(torch.cat([*map(self._patchify, items, chosen)]))

        spec = self._spec
        row_flops = CONNECTOR_COST * 2 * spec.width * 3 * FRAMES_PER_ITEM * spec.patch_size**2
        x = yield from map_rows(convolve, sum(map(len, coordinates)), row_flops, piece_flops)
        if self._position_table is not None:
            interpolate = partial(_interpolate_positions, self._position_table)
            x += torch.cat([*map(interpolate, grids, coordinates)])
        return x.mul_(self._scale)

    def _patchify(self, item: Tensor, coordinates: Tensor) -> Tensor:
        """A row of [frames, y, x, 3] for each patch. An image is repeated as both frames."""
        size = self._spec.patch_size
        grid = item.unflatten(2, (-1, size)).unflatten(1, (-1, size)).permute(1, 3, 0, 2, 4, 5)
        patches = self._normalize(grid[coordinates.unbind(1)])
        return patches.expand(-1, FRAMES_PER_ITEM, -1, -1, -1).flatten(1)


class _WindowLayout(NamedTuple):
    coordinates: np.ndarray  # [patches, 2]: each one's row and column
    window_sizes: np.ndarray  # in patches
    unsort: np.ndarray  # the indices that put the tokens back in row-major order


def _window_layout(
    rows: int, columns: int, merge_size: int, window_size: int | None
) -> _WindowLayout:
    """Orders an item's patches so that those of each window, and of each token, are adjacent."""
    tokens = np.indices((rows // merge_size, columns // merge_size)).reshape(2, -1)
    window_row, window_column = tokens // (window_size or max(rows, columns))
    windows = window_row * (window_column[-1] + 1) + window_column
    order = windows.argsort(kind="stable")
    square = np.indices((merge_size, merge_size)).reshape(2, -1).T
    coordinates = tokens.T[order, None] * merge_size + square
    return _WindowLayout(
        coordinates.reshape(-1, 2), np.bincount(windows) * len(square), order.argsort()
    )


def _interpolate_positions(table: Tensor, grid: tuple[int, int], coordinates: Tensor) -> Tensor:
    """Resizes the learned positions [1, width, side, side] to a grid: [patches, width]."""
    resized = F.interpolate(table, grid, mode="bilinear", align_corners=True)
    return resized[0].permute(1, 2, 0)[coordinates.unbind(1)]


class DeepstackDecoder(Decoder):
    """Adds an image's DeepStack features to the outputs of the first layers, one set to each."""

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        width = x.shape[1]
        for index, layer in enumerate(self.layers):
            x = layer(x, step)
            for media in step.media:
                if index * width < media.deepstack.shape[1]:
                    x[media.rows] += media.deepstack[:, index * width : (index + 1) * width]
        return x


def load_qwen_vl(weights: Weights, spec: ModelSpec) -> Network:
    body = find_prefix(weights, "norm.weight", "model", "model.language_model")
    tower = find_prefix(weights, "patch_embed.proj.weight", "visual", "model.visual")
    names = DecoderNames(norms_from_zero=spec.family == "qwen3_5")
    decoder = DeepstackDecoder(body, weights / "lm_head", spec.decoder, names)
    (weights / "mtp").skip_all()  # a head that drafts tokens
    if spec.vision is None:
        tower.skip_all()
        return Network(decoder)
    return Network(
        decoder,
        QwenVision(tower, spec.vision, spec.decoder.width, VARIANTS[spec.family]),
        partial(grid_positions, per_second=spec.vision.positions_per_second),
    )
