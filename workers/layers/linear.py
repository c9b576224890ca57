"""The parts that models are made of. They alone know the device and the precision."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from ...engine.errors import StartupError
from ...kernels.ops import Activation, LinearSpec, Norm, PagedBatch, Role
from ..loading.linear_weights import draw_matrix, read_matrix, stack_matrices
from ..loading.unpack import is_quantized
from ..loading.weights import DummyWeights, Weights
from ..ranks import Ranks

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}

Block = TypeVar("Block")


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise StartupError(
            f"config.json names the activation {name}. Supported: {', '.join(ACTIVATIONS)}."
        )
    return ACTIVATIONS[name]


def load_norm(weights: Weights, kind: Literal["rms", "layer"], width: int, eps: float) -> Norm:
    bias = weights.load("bias", width) if kind == "layer" else None
    return Norm(kind, weights.load("weight", width), bias, eps)


class Part(NamedTuple):
    """Some of the outputs of a stored linear layer."""

    name: str
    outputs: int  # as stored
    rows: range


class Linear:
    """A projection, fused with the norm before it and the activation or residual after it."""

    def __init__(
        self, weights: Weights, spec: LinearSpec, norm: Norm | None = None, partial: bool = False
    ) -> None:
        """A `partial` layer holds some of the inputs, so its result is summed over the ranks."""
        self._ops = weights.ops
        self._ranks = weights.ranks if partial else Ranks()
        self._packed = self._ops.pack_linear(spec)
        self._norm = norm

    @classmethod
    def load(
        cls,
        weights: Weights,
        inputs: int,
        outputs: dict[str, int] | list[Part],
        role: Role,
        *,
        bias: bool,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        columns: range | None = None,
    ) -> Self:
        """Joins stored layers that share an input: whole ones by name and width, or parts."""
        if isinstance(outputs, dict):
            outputs = [Part(name, width, range(width)) for name, width in outputs.items()]
        matrices, biases, held = [], [], columns or range(inputs)
        for name, width, rows in outputs:
            stored, quantization = weights / name, weights.spec.quantization
            if quantization and role == "decoder" and isinstance(weights, DummyWeights):
                matrices.append(draw_matrix(quantization, rows, held))
            else:
                matrices.append(read_matrix(stored, (width, inputs), rows, held))
            if bias:
                biases.append(stored.read("bias", width)[rows.start : rows.stop])
            # Some quantizers give every layer a bias, of zeros.
            elif is_quantized(stored) and "bias" in stored and stored.read("bias", width).any():
                raise StartupError(f"{stored.describe()} has a bias, but config.json implies none.")
        adds_bias = bias and not (columns and weights.ranks.rank)  # a sum must hold it only once
        offset = torch.cat(biases) if adds_bias else None
        spec = LinearSpec(stack_matrices(weights, matrices), offset, role, activation, gated)
        return cls(weights, spec, norm, partial=columns is not None)

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        residual = None if self._ranks.rank else add_to
        return self._ranks.sum(self._ops.linear(x, self._packed, self._norm, residual))


@dataclass(frozen=True, slots=True)
class MediaRows:
    """A run of a step's tokens that one encoder item filled."""

    rows: slice
    extras: Tensor  # the item's features beyond its embeddings: [rows, some multiple of the width]
    ends_item: bool


@dataclass(frozen=True, slots=True)
class StepInputs:
    """What every decoder layer needs to know of a step's tokens."""

    cos: Tensor  # [tokens, head_dim / 2]
    sin: Tensor
    batch: PagedBatch
    media: Sequence[MediaRows] = ()  # in order; a recorded step has none


class Stack(Generic[Block]):
    """A model's repeated blocks. Each one that a loop finishes with counts as progress."""

    def __init__(self, weights: Weights, count: int, load: Callable[[Weights], Block]) -> None:
        self._blocks = [load(weights / index) for index in range(count)]
        self._report_progress = weights.report_progress

    def __len__(self) -> int:
        return len(self._blocks)

    def __iter__(self) -> Iterator[Block]:
        return self.between(0, len(self))

    def between(self, start: int, stop: int) -> Iterator[Block]:
        for block in self._blocks[start:stop]:
            yield block
            self._report_progress()
