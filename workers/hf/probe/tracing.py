"""Runs a model on stand-ins for its weights, and notes what it does.

Stand-ins cost no memory and almost no arithmetic. They treat each token by itself, even the one for
attention, so a token that affects another has done so in some way that the engine would not keep.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.masking_utils import sdpa_mask

from ..encoder import as_tensors
from ..passes import Pass, ReachedDecoder, current, install_hooks
from ..skeleton import is_routed, linear_roles, placeholder, set_parameters

MAX_DENSE_VALUES = 1 << 22
STAND_IN_GAIN = 0.3  # below 1, so that rounding errors die out


@dataclass(frozen=True)
class AttentionCall:
    module: str
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    mask: Any
    window: int | None  # None if the mask is not one of transformers' usual ones
    options: dict[str, Any]


class Trace(Pass):
    logits: Tensor

    def __init__(self, whole: bool, head_rows: slice) -> None:
        self.decoder_inputs: dict[str, Any] | None = None
        self.attentions: list[AttentionCall] = []  # the decoder's
        self.top_ks: set[int] = set()
        self.encoder_flops = 0  # in linear layers
        self._whole, self._head_rows = whole, head_rows
        self._windows: dict[Tensor, int] = {}  # by mask

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        inputs: dict[str, np.ndarray],
        whole: bool = False,
        head_rows: slice = slice(-1, None),
    ) -> Self:
        """Unless `whole`, it stops where the decoder begins."""
        trace = cls(whole, head_rows)
        with suppress(ReachedDecoder):
            trace.logits = trace.run(
                model, **as_tensors(inputs, torch.device("cpu"), torch.float32)
            )
        return trace

    def __getitem__(self, name: str) -> Any:
        return (self.decoder_inputs or {}).get(name)

    def enter_decoder(self, inputs: dict[str, Any]) -> None:
        self.decoder_inputs = {
            k: v.clone() if isinstance(v, Tensor) else v for k, v in inputs.items()
        }
        if not self._whole:
            raise ReachedDecoder

    def mask(self, **arguments: Any) -> Tensor | None:
        arguments["allow_is_causal_skip"] = False
        mask = sdpa_mask(**arguments)
        if mask is not None:
            self._windows[mask] = arguments.get("local_size") or 0
        return mask

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
    ) -> Tensor:
        (_, heads, _, dim), kv_heads, value_dim = q.shape, k.shape[1], v.shape[3]
        y = F.pad(q, (0, value_dim - dim))
        if self.decoder_inputs is not None and q.shape[2] == k.shape[2]:
            k = F.pad(k, (0, value_dim - dim))
            y = y + (k + v).repeat_interleave(heads // kv_heads, 1)
        if self.decoder_inputs is not None:
            window = self._windows.get(mask) if isinstance(mask, Tensor) else None
            if window == 0:  # a model that composes its own mask states the window only here
                window = options.get("sliding_window") or 0
            sizes = heads, kv_heads, dim, value_dim
            self.attentions.append(
                AttentionCall(type(module).__name__, *sizes, mask, window, options)
            )
        return y.transpose(1, 2).contiguous()

    def head_rows(self, hidden: Tensor) -> Tensor:
        return hidden[:, self._head_rows]


def use_stand_ins(model: PreTrainedModel) -> None:
    linears = linear_roles(model)
    generator = torch.Generator().manual_seed(0)

    def value_of(module: nn.Module, name: str, meta: Tensor) -> Tensor:
        if module in linears or is_routed(module) or not meta.is_floating_point():
            return (
                placeholder(meta, "cpu")
                if meta.is_floating_point()
                else torch.zeros_like(meta, device="cpu")
            )
        if meta.ndim < 2:
            return 1 + 0.1 * torch.randn(meta.shape, generator=generator)
        scale = 1 if isinstance(module, nn.Embedding) else (meta.numel() / len(meta)) ** -0.5
        if meta.numel() <= MAX_DENSE_VALUES:
            return scale * torch.randn(meta.shape, generator=generator)
        values = scale * torch.randn(sum(meta.shape), generator=generator)
        return values.as_strided(meta.shape, [1] * meta.ndim)

    set_parameters(model, value_of)
    module: Any
    for module in model.modules():
        if module in linears:
            module.forward = partial(_linear, module.out_features)
        elif is_routed(module):
            module.forward = _experts
    install_hooks(model)


def _linear(outputs: int, x: Tensor) -> Tensor:
    trace = current()
    if isinstance(trace, Trace) and trace.decoder_inputs is None:
        trace.encoder_flops += 2 * x.numel() * outputs
    wide = torch.cat([x] * -(-outputs // x.shape[-1]), -1) if outputs > x.shape[-1] else x
    return wide[..., :outputs] * _gains(outputs)


@cache
def _gains(count: int) -> Tensor:
    return STAND_IN_GAIN * torch.randn(count, generator=torch.Generator().manual_seed(count))


def _experts(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if isinstance(trace := current(), Trace):
        trace.top_ks.add(top_k_index.shape[1])
    return STAND_IN_GAIN * hidden_states * top_k_weights.mean(1, keepdim=True)


def is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool(((actual - expected).norm(dim=-1) <= 1e-3 * expected.norm(dim=-1)).all())
