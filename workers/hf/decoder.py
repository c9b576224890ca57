"""A step through transformers' language model: all sequences in one row, on the paged KV cache."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...engine.specs import RopeSpec
from ...engine.specs.hf import HfSpec
from ..layers import StepInputs
from ..layers.attention import PagedAttention
from ..layers.half import DecoderNames
from ..layers.stack import Stack
from ..loading.weights import Weights
from .passes import DEEPSTACK_FEATURES, DEEPSTACK_MASK, Pass

NEVER = -1e4  # a logit, which float16 can hold


class HfDecoder:
    layer_inputs = None
    extra_kv_bytes = 0

    def __init__(self, model: PreTrainedModel, weights: Weights) -> None:
        spec, ops = weights.spec, weights.ops
        assert spec.hf
        self._model, self._hf, self._specs = model, spec.hf, spec.decoder.attentions
        layers = (PagedAttention(weights / "none", each, DecoderNames()) for each in self._specs)
        self._layers = Stack(layers, weights.report_progress)
        self._ropes, self._vocab_size = spec.decoder.ropes, spec.decoder.vocab_size
        self._zero = torch.zeros((), dtype=ops.dtype, device=ops.device)

    def allocate_cache(self, blocks: int, rows: int, window_blocks: int = 0) -> None:
        for layer, spec in zip(self._layers, self._specs, strict=True):
            layer.allocate_cache((spec.window and window_blocks) or blocks)

    def copy_state(self, source: int, target: int) -> None:
        """It has no recurrent state."""

    def embed(self, ids: Tensor) -> Tensor:
        """The model embeds its own tokens, so only the rows that media fills are read."""
        return self._zero

    def cos_sin(
        self, positions: Tensor, prompt_lengths: Tensor | None = None
    ) -> dict[RopeSpec, tuple[Tensor, Tensor]]:
        """The model rotates its own queries and keys, so the kernels get angles of 0."""
        return dict.fromkeys(self._ropes, (self._zero + 1, self._zero))

    def next_logits(self, x: Tensor, step: StepInputs) -> Tensor:
        logits = self._run(_DecoderPass(x, step, iter(self._layers)), step)
        return padded(logits.clone(), self._vocab_size)  # the sampler writes to it

    def hidden_states(self, x: Tensor, step: StepInputs) -> Tensor:
        self._run(one_step := _PoolingPass(x, step, iter(self._layers)), step)
        return one_step.hidden.clone()

    def _run(self, one_step: Pass, step: StepInputs) -> Tensor:
        assert step.ids is not None and step.positions is not None
        positions = position_ids(step.positions, self._hf)
        with torch.inference_mode():  # its many small ops and views then cost less
            return one_step.run(
                self._model, input_ids=step.ids.long()[None], position_ids=positions
            )


def padded(logits: Tensor, vocab_size: int) -> Tensor:
    """With tokens that the head has no row for, and that are never sampled."""
    missing = vocab_size - logits.shape[1]
    return F.pad(logits, (0, missing), value=NEVER) if missing else logits


def position_ids(positions: Tensor, spec: HfSpec) -> Tensor:
    """From ours, [3, tokens], to the model's."""
    ids = positions.long() + spec.first_position
    return ids[:1] if spec.position_axes == 1 else ids[:, None]


class _DecoderPass(Pass):
    def __init__(self, x: Tensor, step: StepInputs, layers: Iterator[PagedAttention]) -> None:
        self._x, self._step, self._layers = x, step, layers

    def enter_decoder(self, inputs: dict[str, Any]) -> None:
        media, x = self._step.media, self._x
        for each in media:
            inputs["inputs_embeds"][0, each.rows] = x[each.rows]
        if media and media[0].deepstack.shape[1]:
            inputs[DEEPSTACK_MASK] = mask = x.new_zeros(1, len(x), dtype=torch.bool)
            for each in media:
                mask[0, each.rows] = True
            features = torch.cat([each.deepstack for each in media])
            inputs[DEEPSTACK_FEATURES] = [*features.split(x.shape[1], dim=1)]

    def mask(self, **arguments: Any) -> None:
        """The probe has found each layer's mask, and the kernels apply it."""

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
    ) -> Tensor:
        if mask is not None:
            raise RuntimeError(f"{type(module).__name__} made an attention mask of its own")
        dim, value_dim = q.shape[3], v.shape[3]
        q, k, v = (by_token(x) for x in (scaled(q, options), k, v))
        if value_dim < dim:
            v = F.pad(v, (0, dim - value_dim))
        y = next(self._layers).attend(q, (k, v), self._step).view(1, len(q), -1, dim)
        return y if value_dim == dim else y[..., :value_dim].contiguous()

    def head_rows(self, hidden: Tensor) -> Tensor:
        return hidden.index_select(1, self._step.batch.last_tokens)


class _PoolingPass(_DecoderPass):
    def head_rows(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden[0]
        return hidden[:, :1]


def scaled(q: Tensor, options: dict[str, Any]) -> Tensor:
    """The kernels scale scores by dim ** -0.5, so any other scale goes into the queries."""
    scale, usual = options.get("scaling"), q.shape[-1] ** -0.5
    return q if scale in (None, usual) else q * (scale / usual)


def by_token(x: Tensor) -> Tensor:
    """From [batch, heads, tokens, dim] to the kernels' [batch * tokens, heads, dim]."""
    x = x.transpose(1, 2).flatten(0, 1)
    return x if x.stride(2) == 1 else x.contiguous()
