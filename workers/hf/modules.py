"""Puts our kernels behind the forward of a model's linear layers, MLPs, experts and norms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.formats import Activation, Role
from ...kernels.ops import ExpertsSpec, LinearSpec, Norm, Ops
from ..layers import Linear
from ..loading.adapters import Source, StoredLinear
from ..loading.linear_weights import as_served
from ..loading.weights import Weights
from .passes import current
from .recognition import as_mlp, as_norm, experts_activation

# The tensors of the layers that are to be packed, by module and name. They are still on disk.
Stored = dict[nn.Module, dict[str, Tensor]]
QKV = "q_proj", "k_proj", "v_proj"


def use_kernels(
    model: nn.Module, stored: Stored, roles: Mapping[Any, Role], weights: Weights
) -> None:
    """Empties `stored` as it goes, so that a layer is never held twice for long."""
    ops, names = weights.ops, {module: name for name, module in model.named_modules()}

    def pack(layers: Sequence[nn.Linear], **options: Any) -> Linear:
        tensors, role = [stored.pop(layer) for layer in layers], roles[layers[0]]
        matrix = as_served(weights, torch.cat([each["weight"] for each in tensors]), role)
        biases = [each.get("bias", torch.zeros(len(each["weight"]))).float() for each in tensors]
        bias = torch.cat(biases) if any("bias" in each for each in tensors) else None
        weights.report_progress()
        sources = [
            Source(names[x], (x.out_features, x.in_features), range(x.out_features)) for x in layers
        ]
        return Linear(weights, StoredLinear(matrix, bias, role, sources=sources, **options))

    module: Any
    for module in model.modules():
        if (mlp := as_mlp(module)) and mlp.down in stored:
            first = pack(mlp.first, activation=mlp.activation, gated=mlp.gated)
            flops = sum(map(_row_flops, [*mlp.first, mlp.down]))
            module.forward = _ByRow(ops, partial(_mlp, first, pack([mlp.down])), flops)
        elif roles.get(getattr(module, QKV[0], None)) == "decoder" and (
            qkv := _qkv(module, stored)
        ):
            fused = _ByRow(ops, pack(qkv), sum(map(_row_flops, qkv)))
            shared = _SharedInput(fused, [layer.out_features for layer in qkv])
            for index, layer in enumerate(qkv):
                layer.forward = partial(shared.output, index)
        elif module in stored and module in roles:
            module.forward = _ByRow(ops, pack([module]), _row_flops(module))
        elif module in stored and (activation := experts_activation(module)):
            module.forward = _Experts(weights, module, stored.pop(module), activation)
        elif norm := as_norm(module):
            module.forward = partial(_normalize, ops, _in_dtype(norm, ops.dtype))


class _ByRow:
    def __init__(
        self, ops: Ops[Any, Any], compute: Callable[[Tensor], Tensor], row_flops: float
    ) -> None:
        self._dtype, self._compute, self._row_flops = ops.dtype, compute, row_flops

    def __call__(self, x: Tensor) -> Tensor:
        y = current().map_rows(self._compute, _rows(x, self._dtype), self._row_flops)
        return _like(y, x)


class _SharedInput:
    """Layers that usually read the same tensor. The first to be called computes them all."""

    def __init__(self, fused: _ByRow, widths: list[int]) -> None:
        self._fused, self._widths = fused, widths
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # by layer, an input and its output

    def output(self, index: int, x: Tensor) -> Tensor:
        if index not in self._waiting or self._waiting[index][0] is not x:
            outputs = self._fused(x).split_with_sizes(self._widths, -1)
            self._waiting = {each: (x, y) for each, y in enumerate(outputs)}
        return self._waiting.pop(index)[1]


def _qkv(attention: nn.Module, stored: Stored) -> list[Any]:
    layers: list[Any] = [getattr(attention, name, None) for name in QKV]
    fusable = all(each in stored and each.in_features == layers[0].in_features for each in layers)
    return layers if fusable else []


class _Experts:
    """The model's own router has chosen, and the kernel is given scores that choose the same."""

    def __init__(
        self, weights: Weights, module: Any, tensors: dict[str, Tensor], activation: Activation
    ) -> None:
        assert weights.spec.hf
        gate_up, down = (
            [
                LinearSpec(as_served(weights, matrix.contiguous(), "decoder"), None, "decoder")
                for matrix in (tensors[name].mT if module.is_transposed else tensors[name])
            ]
            for name in ("gate_up_proj", "down_proj")
        )
        gate_up = [replace(each, activation=activation, gated=True) for each in gate_up]
        self._ops, self._count, self._top_k = weights.ops, len(down), weights.spec.hf.top_k
        self._packed = self._ops.pack_experts(ExpertsSpec(gate_up, down, self._top_k))
        weights.report_progress()

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, shares = _rows(hidden_states, self._ops.dtype), top_k_weights.float()
        assert shares.shape[1] == self._top_k
        scores = shares.new_full((len(x), self._count), -1e30)
        scores.scatter_(1, top_k_index, shares.log().clamp_(min=-1e20))
        y = self._ops.experts(x, self._packed, scores)  # whose softmax adds up to 1
        return _like(y.mul_(shares.sum(1, keepdim=True)), hidden_states)


def _mlp(first: Linear, down: Linear, x: Tensor) -> Tensor:
    return down(first(x))


def _normalize(ops: Ops[Any, Any], norm: Norm, x: Tensor) -> Tensor:
    return _like(ops.normalize(_rows(x, ops.dtype), norm), x)


def _in_dtype(norm: Norm, dtype: torch.dtype) -> Norm:
    if norm.bias is None:
        return norm
    return replace(norm, weight=norm.weight.to(dtype), bias=norm.bias.to(dtype))


def _row_flops(layer: nn.Linear) -> int:
    return 2 * layer.in_features * layer.out_features


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.dtype == dtype and rows.is_contiguous() else rows.to(dtype).contiguous()


def _like(rows: Tensor, x: Tensor) -> Tensor:
    y = rows.view(*x.shape[:-1], rows.shape[1])
    return y if y.dtype == x.dtype else y.to(x.dtype)
