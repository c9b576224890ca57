"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: an encoder of whole images, and positions on three axes."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.specs import ModelSpec, VisionSpec
from ...engine.specs.qwen_vl import FRAMES_PER_ITEM, VISION_ROPE_BASE
from ..hardware.transfer import upload
from ..layers.linear import Linear, Stack, StepInputs, load_norm
from ..layers.rotary import plain_frequencies
from ..loading.weights import Weights
from .decoder import Decoder
from .network import Network, locate
from .patches import CENTRED, CLIP, PixelNormalizer, PixelStatistics, load_convolution
from .positions import grid_positions
from .vision import BlockNames, Patches, VisionBlock, VisionEncoder


class Generation(NamedTuple):
    block: BlockNames
    merger: tuple[str, str, str] = ("ln_q", "mlp.0", "mlp.2")  # a norm and two layers
    patch_bias: bool = False
    statistics: PixelStatistics = CLIP


GENERATIONS = {
    "qwen2_vl": Generation(BlockNames()),
    "qwen2_5_vl": Generation(BlockNames(up=("mlp.gate_proj", "mlp.up_proj"), down="mlp.down_proj")),
    "qwen3_vl": Generation(
        BlockNames(up=("mlp.linear_fc1",), down="mlp.linear_fc2"),
        merger=("norm", "linear_fc1", "linear_fc2"),
        patch_bias=True,
        statistics=CENTRED,
    ),
}


@dataclass(slots=True, kw_only=True)
class WindowedPatches(Patches):
    """In the order of windows, then of the tokens in a window, then of a token's patches."""

    item_bounds: Tensor
    window_bounds: Tensor
    places: Tensor  # where each token is in that order
    deepstack: list[Tensor] = field(default_factory=list)


class Merger:
    """Makes a token of each square of patches."""

    def __init__(
        self,
        weights: Weights,
        spec: VisionSpec,
        outputs: int,
        names: tuple[str, str, str],
        norm_joined: bool = False,
    ) -> None:
        norm, up, down = names
        self._ops = weights.ops
        self._joined = joined = spec.width * spec.merge_size**2
        self._norm_width = joined if norm_joined else spec.width
        self._norm = load_norm(weights / norm, spec.norm, self._norm_width, spec.norm_eps)
        self._up = Linear.load(
            weights, joined, {up: joined}, "connector", bias=True, activation="gelu"
        )
        self._down = Linear.load(weights, joined, {down: outputs}, "connector", bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        x = self._ops.normalize(x.view(-1, self._norm_width), self._norm)
        return self._down(self._up(x.view(-1, self._joined)))


class QwenVision(VisionEncoder):
    def __init__(
        self, weights: Weights, spec: VisionSpec, decoder_width: int, generation: Generation
    ) -> None:
        self._spec, self._device = spec, weights.ops.device
        self._normalize = PixelNormalizer(weights, generation.statistics)
        kernel = (spec.width, 3, FRAMES_PER_ITEM, spec.patch_size, spec.patch_size)
        self._convolution = load_convolution(
            weights / "patch_embed.proj", *kernel, bias=generation.patch_bias
        )
        self._position_table = None
        if side := spec.position_table_size:
            table = weights.load("pos_embed.weight", side**2, spec.width).float()
            self._position_table = table.view(1, side, side, -1).permute(0, 3, 1, 2)
        head_dim = spec.width // spec.heads
        self._frequencies = plain_frequencies(VISION_ROPE_BASE, head_dim // 4).to(self._device)
        self.blocks = Stack(
            weights / "blocks",
            spec.layers,
            lambda block: VisionBlock(block, spec, generation.block),
        )
        merger = partial(Merger, spec=spec, outputs=decoder_width, names=generation.merger)
        self._merger = merger(weights / "merger")
        self._deepstack_mergers = {
            layer: merger(weights / "deepstack_merger_list" / index, norm_joined=True)
            for index, layer in enumerate(spec.deepstack_layers)
        }

    def embed(self, items: list[Tensor]) -> Patches:
        spec = self._spec
        grids = [
            (item.shape[1] // spec.patch_size, item.shape[2] // spec.patch_size) for item in items
        ]
        layouts = [_lay_out(*grid, spec.merge_size, spec.window_size) for grid in grids]
        coordinates = [upload(layout.coordinates, self._device) for layout in layouts]
        x = self._convolution(torch.cat([*map(self._cut, items, coordinates)]))
        if self._position_table is not None:
            x += torch.cat([*map(partial(_resample, self._position_table), grids, coordinates)])
        angles = (torch.cat(coordinates)[:, :, None] * self._frequencies).flatten(1)

        item_starts = np.cumsum([0, *(rows * columns for rows, columns in grids)])
        window_starts = np.concatenate([[0], *(layout.window_sizes for layout in layouts)]).cumsum()
        first_tokens = item_starts[:-1] // spec.merge_size**2
        places = [
            layout.places + first for layout, first in zip(layouts, first_tokens, strict=True)
        ]
        item_bounds = upload(item_starts, self._device, torch.int32)
        return WindowedPatches(
            x,
            item_bounds,
            rotation=(angles.cos(), angles.sin()),
            item_bounds=item_bounds,
            window_bounds=upload(window_starts, self._device, torch.int32),
            places=upload(np.concatenate(places), self._device),
        )

    def advance(self, patches: Patches, start_layer: int, stop_layer: int) -> None:
        assert isinstance(patches, WindowedPatches)
        for layer, block in enumerate(self.blocks.between(start_layer, stop_layer), start_layer):
            unwindowed = layer in self._spec.unwindowed_layers
            patches.bounds = patches.item_bounds if unwindowed else patches.window_bounds
            block(patches)
            if merger := self._deepstack_mergers.get(layer):
                patches.deepstack.append(merger(patches.x))

    def project(self, patches: Patches) -> Tensor:
        assert isinstance(patches, WindowedPatches)
        return torch.cat([self._merger(patches.x), *patches.deepstack], dim=1)[patches.places]

    def _cut(self, item: Tensor, coordinates: Tensor) -> Tensor:
        """A row of [frames, y, x, 3] for each patch. An image stands for both frames."""
        size = self._spec.patch_size
        grid = item.unflatten(2, (-1, size)).unflatten(1, (-1, size)).permute(1, 3, 0, 2, 4, 5)
        patches = self._normalize(grid[coordinates.unbind(1)])
        return patches.expand(-1, FRAMES_PER_ITEM, -1, -1, -1).flatten(1)


class _Layout(NamedTuple):
    coordinates: np.ndarray  # [patches, 2]: each one's row and column
    window_sizes: np.ndarray  # in patches
    places: np.ndarray  # of the tokens, taken row by row


def _lay_out(rows: int, columns: int, merge_size: int, window_size: int | None) -> _Layout:
    """Orders an item's patches so that each window, and each token, is one run of them."""
    tokens = np.indices((rows // merge_size, columns // merge_size)).reshape(2, -1)
    window_row, window_column = tokens // (window_size or max(rows, columns))
    windows = window_row * (window_column[-1] + 1) + window_column
    order = windows.argsort(kind="stable")
    square = np.indices((merge_size, merge_size)).reshape(2, -1).T
    coordinates = tokens.T[order, None] * merge_size + square
    return _Layout(coordinates.reshape(-1, 2), np.bincount(windows) * len(square), order.argsort())


def _resample(table: Tensor, grid: tuple[int, int], coordinates: Tensor) -> Tensor:
    """Stretches a table of [1, width, side, side] over a grid, and gives each patch its row."""
    stretched = F.interpolate(table, grid, mode="bilinear", align_corners=True)
    return stretched[0].permute(1, 2, 0)[coordinates.unbind(1)]


class DeepstackDecoder(Decoder):
    """Adds an image's further features to the outputs of the first layers, one set to each."""

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        width = x.shape[1]
        for layer, block in enumerate(self.blocks):
            x = block(x, step)
            for media in step.media:
                if layer * width < media.extras.shape[1]:
                    x[media.rows] += media.extras[:, layer * width : (layer + 1) * width]
        return x


def load_qwen_vl(weights: Weights, spec: ModelSpec) -> Network:
    assert spec.vision is not None
    body = locate(weights, "norm.weight", "model", "model.language_model")
    tower = locate(weights, "patch_embed.proj.weight", "visual", "model.visual")
    return Network(
        DeepstackDecoder(body, weights / "lm_head", spec.decoder),
        QwenVision(tower, spec.vision, spec.decoder.width, GENERATIONS[spec.family]),
        partial(grid_positions, per_second=spec.vision.positions_per_second),
    )
