"""Encodes an image with transformers' own forward, which is stopped where the decoder begins.

So an item's features are whatever the model would put in its place, separators and all. The forward
runs in a greenlet, so that it can pause between any two pieces of work.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ...engine.hf_processor import process_blank
from ...engine.protocol import EncoderItem
from ...kernels.formats import MAX_HEAD_DIM
from ...kernels.ops import Ops
from ..hardware.transfer import upload
from ..loading.weights import Weights
from ..models.pieces import Pieces, map_rows, row_ranges
from ..models.row_share import Runs
from ..models.vision import VisionEncoder, attend_in_pieces
from ..ranks import ALONE, Ranks
from .decoder import by_token, scaled
from .passes import DEEPSTACK_FEATURES, DEEPSTACK_MASK, Pass, ReachedDecoder

Result = TypeVar("Result")
# Options of transformers' attention functions that change the result, and that our kernel lacks.
UNSUPPORTED_OPTIONS = ("position_bias", "s_aux", "softcap")

logger = logging.getLogger("vergence")


class HfEncoder(VisionEncoder):
    def __init__(self, model: PreTrainedModel, weights: Weights) -> None:
        spec = weights.spec
        assert spec.hf and spec.hf.processor and spec.vision
        self._model, self._ops, self._report_progress = model, weights.ops, weights.report_progress
        self._processor, self._vision, self._width = (
            spec.hf.processor,
            spec.vision,
            spec.embedding_width,
        )

    def upload(self, item: EncoderItem, device: torch.device) -> EncoderItem:
        return item

    def item_of(self, pixels: np.ndarray) -> EncoderItem:
        blank = process_blank(self._processor, pixels.shape[1:3], self._vision.max_item_tokens)
        return EncoderItem(b"", pixels, 0, len(blank.span), blank.inputs)

    def encode(
        self, items: list[EncoderItem], piece_flops: float, ranks: Ranks = ALONE
    ) -> Pieces[Tensor]:
        features = []
        for item in items:
            task = greenlet(partial(self._encode_one, item, piece_flops))
            answer = task.switch()
            while not task.dead:
                self._report_progress()
                yield answer
                answer = task.switch()
            features.append(answer)
        return torch.cat(features)

    def _encode_one(self, item: EncoderItem, piece_flops: float) -> Tensor:
        ops, encoding = self._ops, _EncoderPass(self._ops, piece_flops)
        try:
            with suppress(ReachedDecoder):
                encoding.run(self._model, **as_tensors(item.inputs, ops.device, ops.dtype))
        except (RuntimeError, ValueError, IndexError):  # NaN fails its request, and no other
            logger.exception("transformers could not encode an image")
            return torch.full((item.tokens, self._width), torch.nan, device=ops.device).to(
                ops.dtype
            )
        first = np.isin(item.inputs["input_ids"][0], [*self._processor.filled_ids]).argmax()
        return encoding.features[first : first + item.tokens]


def features_in(decoder_inputs: dict[str, Any]) -> Tensor:
    """[tokens, feature sets * width]: the embeddings, and then what DeepStack adds to each."""
    sets = [embeddings := decoder_inputs["inputs_embeds"][0]]
    for features in decoder_inputs.get(DEEPSTACK_FEATURES) or ():
        sets.append(torch.zeros_like(embeddings))
        sets[-1][decoder_inputs[DEEPSTACK_MASK].flatten()] = features.to(embeddings.dtype)
    return torch.cat(sets, 1)


def as_tensors(
    inputs: dict[str, np.ndarray], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    tensors = {name: torch.tensor(array, device=device) for name, array in inputs.items()}
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}


class _EncoderPass(Pass):
    features: Tensor

    def __init__(self, ops: Ops[Any, Any], piece_flops: float) -> None:
        self._ops, self._piece_flops = ops, piece_flops
        self._mask: Tensor | None = None  # the last that was seen, since all the layers share one
        self._mask_hides = False

    def enter_decoder(self, inputs: dict[str, Any]) -> None:
        self.features = features_in(inputs)
        raise ReachedDecoder

    def did(self, flops: float) -> None:
        caller = getcurrent().parent
        assert caller is not None
        caller.switch(flops)

    def map_rows(self, compute: Callable[[Tensor], Tensor], x: Tensor, row_flops: float) -> Tensor:
        if not len(x):
            return compute(x)
        return self._finish(
            map_rows(lambda rows: compute(x[rows]), len(x), row_flops, self._piece_flops)
        )

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
    ) -> Tensor:
        batch, heads, tokens, dim = q.shape
        causal = options.get("is_causal")
        causal = mask is None and (getattr(module, "is_causal", True) if causal is None else causal)
        special = causal or any(options.get(name) is not None for name in UNSUPPORTED_OPTIONS)
        query_flops = 4 * batch * heads * k.shape[2] * dim
        if special:
            y, _ = sdpa_attention_forward(module, q, k, v, mask, **options)
            self.did(tokens * query_flops)
            return y
        if self._hides(mask) or not q.shape == k.shape == v.shape or dim > MAX_HEAD_DIM:
            parts = []
            for rows in row_ranges(tokens, query_flops, self._piece_flops):
                own = mask if mask is None or mask.shape[-2] == 1 else mask[..., rows, :]
                options["is_causal"] = False
                parts.append(sdpa_attention_forward(module, q[:, :, rows], k, v, own, **options)[0])
                self.did((rows.stop - rows.start) * query_flops)
            return torch.cat(parts, 1)
        q, y = scaled(q, options), q.new_empty(batch, tokens, heads * dim)
        for some in row_ranges(batch, tokens * query_flops / batch, self._piece_flops):
            y[some] = self._attend(q[some], k[some], v[some]).view(-1, tokens, heads * dim)
        return y.unflatten(2, (heads, dim))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, heads, tokens, dim = q.shape
        bounds = upload(np.arange(batch + 1) * tokens, q.device, torch.int32)
        if 4 * heads * tokens**2 * dim > self._piece_flops:
            q = q.clone()  # its pieces overwrite it, and the model may read it again
        qkv = [*map(by_token, (q, k, v))]
        runs = Runs(bounds, batch)
        return self._finish(
            attend_in_pieces(self._ops, qkv, runs, batch * tokens, heads, self._piece_flops)
        )

    def _hides(self, mask: Tensor | None) -> bool:
        if mask is not None and mask is not self._mask:
            self._mask = mask
            self._mask_hides = bool(not mask.all() if mask.dtype == torch.bool else mask.any())
        return mask is not None and self._mask_hides

    def _finish(self, pieces: Pieces[Result]) -> Result:
        while True:
            try:
                self.did(next(pieces))
            except StopIteration as end:
                return end.value
