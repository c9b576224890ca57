"""Finds out by experiment which modules compute what one of our fused kernels does.

No class is known by name. A module is run on test values, and must give the kernel's formula.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from ...kernels.formats import Activation
from ...kernels.ops import Norm
from ...kernels.reference import ACTIVATIONS
from .skeleton import is_routed

# Test values span these sizes, so that an epsilon or a clamp shows.
SCALES = torch.tensor([1e-4, 1e-2, 1, 3, 1e2, 1e4])[None, :, None]


class Mlp(NamedTuple):
    """down(activation(gate(x)) * up(x)), or with no gate down(activation(up(x)))"""

    first: list[nn.Linear]  # gate and then up, or one layer that is both, or up alone
    down: nn.Linear
    activation: Activation
    gated: bool


def as_mlp(module: nn.Module) -> Mlp | None:
    layers = [child for child in module.children() if type(child) is nn.Linear]
    others = {*module.parameters()} - {each for layer in layers for each in layer.parameters()}
    if len(layers) not in (2, 3) or others or not _takes_one_argument(module):
        return None
    outputs = {layer: _test_values(layer.out_features, seed) for seed, layer in enumerate(layers)}
    inputs: dict[nn.Linear, Tensor] = {}  # in the order of the calls

    def stand_in(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
        return lambda x: (inputs.setdefault(layer, x.clone()), outputs[layer].clone())[1]

    x = _test_values(layers[0].in_features, seed=3)
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(mock.patch.object(layer, "forward", stand_in(layer)))
        y = _attempt(module, x)
    if len(inputs) < len(layers):
        return None
    *first, down = inputs
    if not (_same(y, outputs[down]) and all(_same(inputs[layer], x) for layer in first)):
        return None
    for order in (first, first[::-1]):
        fused = torch.cat([outputs[layer] for layer in order], -1)
        gated = fused.shape[-1] == 2 * down.in_features
        if activation := _activation_of(fused, inputs[down], gated):
            return Mlp(order, down, activation, gated)
    return None


def experts_activation(module: Any) -> Activation | None:
    """If it is a stack of experts that `Ops.experts` can run."""
    if not (is_routed(module) and module.has_gate and module.is_concatenated):
        return None
    if module.has_bias or getattr(module, "has_post_expert_norm", False):
        return None
    fused = _test_values(64, seed=0)[0]
    return _activation_of(fused, _attempt(module._apply_gate, fused), gated=True)


def as_norm(module: Any) -> Norm | None:
    """Its tensors are in float32."""
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not (isinstance(weight, Tensor) and weight.ndim == 1 and isinstance(eps, float)):
        return None
    if type(module) is nn.LayerNorm:
        bias = torch.zeros_like(weight) if module.bias is None else module.bias
        return Norm("layer", weight.float(), bias.float(), eps)
    if isinstance(module, nn.LayerNorm) or not _takes_one_argument(module):
        return None
    x = _test_values(len(weight), seed=0).to(weight.device)
    with mock.patch.dict(module._parameters, weight=weight.float()):
        y = _attempt(module, x)
    unit = nn.functional.rms_norm(x, weight.shape, eps=eps)
    gains = (weight.float(), 1 + weight.float())
    return next((Norm("rms", gain, None, eps) for gain in gains if _same(y, unit * gain)), None)


def _activation_of(fused: Tensor, result: object, gated: bool) -> Activation | None:
    gate, up = fused.chunk(2, -1) if gated else (fused, 1)
    return next((name for name, f in ACTIVATIONS.items() if _same(result, f(gate) * up)), None)


def _takes_one_argument(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _test_values(width: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(1, SCALES.numel(), width, generator=generator) + 0.3) * SCALES


def _attempt(function: Callable[[Tensor], Any], x: Tensor) -> object:
    with suppress(Exception):  # it may expect another shape, and is then not what we look for
        return function(x.clone())


def _same(actual: object, expected: Tensor) -> bool:
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    return bool(((actual - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all())
