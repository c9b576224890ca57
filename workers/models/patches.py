"""Patch embedding, at the start of a vision encoder, and patch merging, at its end."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.specs import VisionSpec
from ..layers import Linear
from ..loading.adapters import Source, StoredLinear
from ..loading.weights import Weights


class ImageNormalization(NamedTuple):
    """The mean and standard deviation of each channel, on a scale of 0 to 1."""

    mean: Sequence[float]
    std: Sequence[float]


CENTRED = ImageNormalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
CLIP = ImageNormalization((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
IMAGENET = ImageNormalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class PixelNormalizer:
    """Turns uint8 pixels [..., 3] into the values that the encoder was trained on."""

    def __init__(self, weights: Weights, default: ImageNormalization) -> None:
        settings = weights.checkpoint.image_settings(required=False)
        normalize = settings.get("do_normalize", True)
        mean = torch.tensor(settings.get("image_mean", default.mean) if normalize else 0.0)
        std = torch.tensor(settings.get("image_std", default.std) if normalize else 1.0)
        scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
        self._ops = weights.ops
        self._scale = (scale / std).to(self._ops.device)
        self._shift = (mean / std).to(self._ops.device)

    def __call__(self, pixels: Tensor) -> Tensor:
        values = pixels.float()
        return values.mul_(self._scale).sub_(self._shift).to(self._ops.dtype)


def load_convolution(weights: Weights, *shape: int, bias: bool = True) -> Linear:
    """A convolution whose stride equals its size, as a linear layer on channels-last patches.

    `shape` is that of its weight: [outputs, channels, *size].
    """
    kernel = weights.read("weight", *shape).movedim(1, -1).flatten(1)
    bias_vector = weights.read("bias", shape[0]) if bias else None
    sources = [Source(weights.module, shape, range(shape[0]))]
    return Linear(weights, StoredLinear(kernel, bias_vector, "connector", sources=sources))


def space_to_depth(grid: Tensor, size: int) -> Tensor:
    """[n, height, width, channels] to one row for each size x size square, in row-major order."""
    n, height, width, channels = grid.shape
    squares = grid.view(n, height // size, size, width // size, size, channels).transpose(2, 3)
    return squares.reshape(-1, size * size * channels)


class Tiles:
    """Patch embedding and merging, for an encoder of square tiles with learned positions."""

    def __init__(
        self,
        convolution: Weights,
        spec: VisionSpec,
        normalization: ImageNormalization,
        positions: Tensor,
        class_token: Tensor | None = None,
    ) -> None:
        """`positions` has a row for the class token, if there is one, then one for each patch."""
        self._spec = spec
        self._normalize = PixelNormalizer(convolution, normalization)
        size = spec.patch_size
        self._convolution = load_convolution(convolution, spec.width, 3, size, size)
        self._positions = positions.view(-1, spec.width)
        self._first_patch = int(class_token is not None)
        if class_token is not None:
            self._positions[0] += class_token.flatten()

    def embed(self, items: list[Tensor]) -> Tensor:
        pixels = space_to_depth(self._normalize(torch.cat(items)), self._spec.patch_size)
        x = self._positions.repeat(len(items), 1, 1)  # [tiles, class token and patches, width]
        x[:, self._first_patch :] += self._convolution(pixels).unflatten(0, (len(items), -1))
        return x.flatten(0, 1)

    def merge(self, x: Tensor) -> Tensor:
        """Drops the class tokens, and concatenates the patches of each token into one row."""
        side = math.isqrt(self._spec.max_item_patches)
        patches = x.unflatten(0, (-1, len(self._positions)))[:, self._first_patch :]
        return space_to_depth(patches.unflatten(1, (side, side)), self._spec.merge_size)
