"""The linear layer, loaded whole or as one rank's shard, float or quantized."""

from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...engine.errors import StartupError
from ...kernels.formats import Activation, Role
from ...kernels.ops import LinearSpec, Norm
from ..loading.adapters import Source, StoredLinear
from ..loading.linear_weights import (
    as_served,
    read_matrix,
    scale_matrix,
    stack_matrices,
)
from ..loading.unpack import is_quantized
from ..loading.weights import Weights
from ..ranks import Ranks


class Part(NamedTuple):
    """A range of the output channels of one of the checkpoint's linear layers."""

    name: str
    outputs: int  # how many the checkpoint's layer has in all
    rows: range


class Linear:
    """A projection, fused with the norm before it and the activation or residual after it."""

    def __init__(
        self,
        weights: Weights,
        spec: LinearSpec,
        norm: Norm | None = None,
        row_parallel: bool = False,
    ) -> None:
        """A `row_parallel` layer holds a shard of the inputs, so its output is all-reduced."""
        self._ops = weights.ops
        self._ranks = weights.ranks if row_parallel else Ranks()
        self._adapters = weights.adapters
        lora = self._adapters.read(spec) if isinstance(spec, StoredLinear) else None
        self._lora = lora and self._ops.pack_lora(lora)
        # An update comes before the activation, so that moves to its op.
        self._packed = self._ops.pack_linear(
            replace(spec, activation=None, gated=False) if lora else spec
        )
        self._activates = spec.activation is not None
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
        input_shard: range | None = None,
        scale: float = 1,
    ) -> Self:
        """See `read_linear`. With `input_shard`, the layer is row-parallel."""
        spec = read_linear(
            weights, inputs, outputs, role, bias=bias, input_shard=input_shard, scale=scale
        )
        spec = replace(spec, activation=activation, gated=gated)
        return cls(weights, spec, norm, row_parallel=input_shard is not None)

    def weight_rows(self, ids: Tensor) -> Tensor:
        return self._ops.weight_rows(ids, self._packed)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Adds its output to `residual`, if given, which it may overwrite."""
        if self._ranks.rank:  # before an all-reduce, only rank 0 adds the residual
            residual = None
        y = self._ops.linear(x, self._packed, self._norm, residual)
        if self._lora:
            assert residual is None or not self._activates
            y = self._ops.lora(x, self._lora, self._adapters.slots(len(x)), y, self._norm)
        return self._ranks.all_reduce(y)


class BranchOutput:
    """The last projection of a residual branch, with any norm between it and the sum."""

    def __init__(self, weights: Weights, linear: Linear, post_norm: Norm | None) -> None:
        self._ops, self._linear, self._post_norm = weights.ops, linear, post_norm

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        if self._post_norm:
            return self._ops.normalize(self._linear(x), self._post_norm, residual)
        return self._linear(x, residual)


def read_linear(
    weights: Weights,
    inputs: int,
    outputs: dict[str, int] | list[Part],
    role: Role,
    *,
    bias: bool,
    input_shard: range | None = None,
    scale: float = 1,
) -> LinearSpec:
    """Fuses checkpoint layers that have the same input into one.

    `outputs` lists parts of them, or maps the names of whole ones to their widths. `scale`
    multiplies its weights and bias.
    """
    if isinstance(outputs, dict):
        outputs = [Part(name, width, range(width)) for name, width in outputs.items()]
    matrices, biases, columns = [], [], input_shard or range(inputs)
    for name, width, rows in outputs:
        stored = weights / name
        if not weights.prepacked:
            matrices.append(read_matrix(stored, (width, inputs), rows, columns, role))
        if bias:
            biases.append(stored.read("bias", width)[rows.start : rows.stop])
        # Some quantizers give every layer a bias of zeros.
        elif is_quantized(stored) and "bias" in stored and stored.read("bias", width).any():
            raise StartupError(f"{stored.describe()} has a bias, but config.json implies none.")
    # Before an all-reduce, only rank 0 adds the bias.
    adds_bias = bias and not (input_shard and weights.ranks.rank)
    fused_bias = torch.cat(biases) * scale if adds_bias else None
    if weights.prepacked:  # only its shape is needed
        matrix = torch.tensor(torch.nan).expand(sum(len(x.rows) for x in outputs), len(columns))
    else:
        matrix = as_served(weights, scale_matrix(stack_matrices(weights, matrices), scale), role)
    sources = [Source((weights / name).module, (n, inputs), rows) for name, n, rows in outputs]
    return StoredLinear(matrix, fused_bias, role, sources=sources, columns=columns, scale=scale)
