"""How images reach the decoder, and what the vision encoder costs."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel

from ....engine.hf_processor import (
    AFTER,
    BEFORE,
    ProcessedImage,
    model_inputs,
    process,
    sample_image,
)
from ....engine.protocol import MediaSpan
from ....engine.specs import VisionSpec
from ....engine.specs.hf import HfSpec
from ...models.positions import consecutive_positions, grid_positions
from ..decoder import position_ids
from ..encoder import features_in
from ..passes import DEEPSTACK_FEATURES, DEEPSTACK_MASK
from ..skeleton import decoder_of, linear_roles
from . import Unservable
from .prompts import ProcessorProbe
from .tracing import Trace, is_close

MEDIUM_SIZE, LARGE_SIZES = (1024, 1024), [(4096, 4096), (4096, 3072)]
HEADROOM = 1.5  # over the tokens of those, since another shape may take more tiles
MAX_SMALL_TOKENS = 1024  # if a small image takes more, scaling images down saves no memory
# Arguments of a decoder that may differ with an image, and that the engine makes for itself.
OWN_INPUTS = ("inputs_embeds", "position_ids", "attention_mask", DEEPSTACK_MASK, DEEPSTACK_FEATURES)


class ImageProbe:
    def __init__(self, model: PreTrainedModel, processor: ProcessorProbe, spec: HfSpec) -> None:
        self._model, self._processor = model, processor
        width, height = size = processor.spec.sample_size
        text = f"{BEFORE}{processor.spec.placeholder}{AFTER}"
        inputs = model_inputs(processor.spec, text, [sample_image(size)])
        self.trace = Trace.of(model, inputs, whole=True)
        ids = inputs["input_ids"]
        self._call = replace(processor.spec, filled_ids=self._filled_ids(ids))
        self.sample = process(self._call, sample_image(size))
        if not {*self.sample.span} <= {*self.sample.tokens}:
            raise Unservable("an image changes the embeddings of the text around it")

        positions = self.trace["position_ids"]
        axes = 1 if positions is None or positions.ndim == 2 else 3
        first = 0 if positions is None else int(positions.flatten()[0])
        self.spec = replace(spec, position_axes=axes, first_position=first, processor=self._call)
        second = process(self._call, sample_image((height, width + 56)))
        alone = [(self.sample, self.trace), (second, Trace.of(model, second.inputs))]
        for image, trace in alone:
            if not self._has_our_positions(trace, [_span(image, image.span.start)]):
                raise Unservable("it gives an image's tokens positions of an unknown kind")
        if not all(self._is_sum_of(text, alone[:1]) for text in processor.sample_texts(1)):
            raise Unservable("its processor treats an image differently in another prompt")
        self.takes_several = all(self._is_sum_of(text, alone) for text in processor.sample_texts(2))
        self.seen_tokens = {*self.sample.ids[self.sample.tokens.start : self.sample.tokens.stop]}

    def vision(self, most_tokens: int) -> VisionSpec:
        """The plan knows one shape of encoder, so this is one with the same costs."""
        medium, *large = (
            process(self._call, Image.new("RGB", size)) for size in [MEDIUM_SIZE, *LARGE_SIZES]
        )
        for each in large:
            self.seen_tokens.update(each.ids[each.tokens.start : each.tokens.stop])
        counts = [len(each.span) for each in (self.sample, medium, *large)]
        varies = len({*counts}) > 1
        tokens = min(int(max(counts) * (HEADROOM if varies else 1)), most_tokens)
        if tokens < counts[0]:
            raise Unservable(
                f"even a small image takes {counts[0]} tokens, of {most_tokens} at most"
            )

        model = self._model
        language = {*decoder_of(model).parameters(), *model.get_output_embeddings().parameters()}  # pyright: ignore[reportOptionalMemberAccess]
        total = sum(each.numel() for each in {*model.parameters()} - language) or 1
        stacked = [layer for layer, role in linear_roles(model).items() if role == "vision"]
        in_layers = sum(layer.weight.numel() for layer in stacked)
        inputs = Counter(layer.in_features for layer in stacked)
        width = -(-max(inputs, key=inputs.__getitem__, default=1) // 4) * 4
        layers = max(round(in_layers / (12 * width**2)), 1)
        merge = max(round(math.sqrt(self.trace.encoder_flops / (2 * total * counts[0]))), 1)
        scalable = varies and counts[0] <= MAX_SMALL_TOKENS
        measured = medium if scalable else large[0]
        vision = VisionSpec(
            width=width,
            mlp_width=max(int(in_layers / (2 * layers * width)) - 2 * width, 1),
            layers=layers,
            heads=1,
            norm_eps=0.0,
            activation="gelu",
            patch_size=max(round(measured.size[0] / math.sqrt(len(measured.span)) / merge), 1),
            merge_size=merge,
            max_item_patches=tokens * merge**2,
            outer_parameters=0,
            native_resolution=scalable,
            deepstack_layers=(0,) * len(self.trace[DEEPSTACK_FEATURES] or ()),
        )
        return replace(vision, outer_parameters=max(total - vision.layer_parameters, 0))

    def _filled_ids(self, ids: np.ndarray) -> frozenset[int]:
        """Compares the decoder's inputs with those for the same tokens and no image."""
        seen, blind = self.trace, Trace.of(self._model, {"input_ids": ids})
        if not all(isinstance(each["inputs_embeds"], Tensor) for each in (seen, blind)):
            raise Unservable("its decoder does not take images as embeddings")
        if seen["inputs_embeds"].shape[:2] != ids.shape:
            raise Unservable("an image takes other positions than its tokens do")
        for name, value in (seen.decoder_inputs or {}).items():
            if name not in OWN_INPUTS and not _is_unchanged(value, blind[name]):
                raise Unservable(f"its decoder takes {name} from an image, besides embeddings")
        changed = (seen["inputs_embeds"] != blind["inputs_embeds"]).any(-1).numpy()
        if not changed.any():
            raise Unservable("an image does not reach its decoder as embeddings")
        return frozenset(ids[changed].tolist())

    def _has_our_positions(self, trace: Trace, spans: list[MediaSpan]) -> bool:
        if (actual := trace["position_ids"]) is None:
            return self.spec.position_axes == 1
        on_grid = self.spec.position_axes > 1
        if on_grid and any(math.prod(span.grid) != span.length for span in spans):
            return False
        positions = grid_positions(spans, None) if on_grid else consecutive_positions(spans)
        ours = torch.tensor(positions.between(0, actual.shape[-1]))
        return torch.equal(actual, position_ids(ours, self.spec))

    def _is_sum_of(self, text: str, alone: Sequence[tuple[ProcessedImage, Trace]]) -> bool:
        """Whether in this prompt each image gets the tokens and features that it does alone."""
        ids, spans = [], []
        for token in self._processor.expected_ids(text):
            if token == self._processor.placeholder_id:
                image, _ = alone[len(spans)]
                spans.append(_span(image, len(ids) + image.span.start - image.tokens.start))
                ids += image.ids[image.tokens.start : image.tokens.stop]
            else:
                ids.append(token)
        try:
            inputs = model_inputs(self._call, text, [sample_image(each.size) for each, _ in alone])
            if inputs["input_ids"].tolist() != [ids]:
                return False
            whole = Trace.of(self._model, inputs)
        except Exception:  # a processor or a model that takes only one image may raise anything
            return False
        return self._has_our_positions(whole, spans) and all(
            is_close(
                features_in(whole.decoder_inputs or {})[span.start : span.stop],
                features_in(trace.decoder_inputs or {})[image.span.start : image.span.stop],
            )
            for span, (image, trace) in zip(spans, alone, strict=True)
        )


def _span(image: ProcessedImage, start: int) -> MediaSpan:
    return MediaSpan(b"", start, len(image.span), image.grid)


def _is_unchanged(value: object, other: object) -> bool:
    if isinstance(value, Tensor):
        return isinstance(other, Tensor) and torch.equal(value, other)
    return not isinstance(value, list | tuple | dict) or not value
