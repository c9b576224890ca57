"""Per-layer embeddings, by which Gemma 4's small models keep half their weights in a table."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ...engine.specs import DecoderSpec
from ...engine.specs.decoder import LayerInputSpec
from ..loading.weights import Weights
from .half import DecoderNames, Half
from .linear import BranchOutput, Linear
from .step_inputs import MediaRows, StepInputs
from .vocabulary import VocabularyLayers

BLEND = 2**-0.5  # of the table's row, and of the projected embedding


class LayerInputs:
    """Makes a step's inputs for all the layers, before the first of them runs."""

    def __init__(
        self, body: Weights, spec: DecoderSpec, names: DecoderNames, vocabulary: VocabularyLayers
    ) -> None:
        self._ops, self._vocabulary, self._media_id = body.ops, vocabulary, spec.media_input_id
        total = spec.layer_inputs_width
        self._width = total // len(spec.layers)
        table = vocabulary.read_shard(body / "embed_tokens_per_layer", total)
        self._table = table.to(body.ops.device, copy=True)  # in the checkpoint's dtype
        outputs = {"per_layer_model_projection": total}
        self._project = Linear.load(body, spec.width, outputs, "decoder", bias=False)
        # The projection is divided by the root of the width, which only the norm's epsilon feels.
        eps = spec.norm_eps * spec.width
        norm = names.load_norm(body / "per_layer_projection_norm", self._width, eps)
        self._norm = replace(norm, weight=norm.weight.float() * BLEND)

    def __call__(self, ids: Tensor, x: Tensor, media: Sequence[MediaRows]) -> Tensor:
        for each in media:
            ids[each.rows] = self._media_id
        rows = self._vocabulary.gather(self._look_up, ids).mul_(self._width**0.5 * BLEND)
        projected, rows = (y.view(len(x), -1, self._width) for y in (self._project(x), rows))
        return self._ops.normalize(projected, self._norm, residual=rows).flatten(1)

    def _look_up(self, ids: Tensor) -> Tensor:
        return self._table.index_select(0, ids).to(self._ops.dtype)


class LayerInput(Half):
    """Adds one layer's input to the residual, through a gate. Every rank holds all of it."""

    def __init__(
        self, spec: LayerInputSpec, index: int, layers: Weights, names: DecoderNames
    ) -> None:
        weights, width, own = layers / index, spec.width, spec.input_width
        self._ops, self._columns = weights.ops, slice(index * own, (index + 1) * own)
        self._gate = Linear.load(
            weights,
            width,
            {"per_layer_input_gate": own},
            "decoder",
            bias=False,
            activation=spec.activation,
        )
        project = Linear.load(weights, own, {"per_layer_projection": width}, "decoder", bias=False)
        norm = names.load_norm(weights / "post_per_layer_input_norm", width, spec.norm_eps)
        self._output = BranchOutput(weights, project, norm)

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        assert step.layer_inputs is not None
        gated = self._gate(x)
        self._ops.gate(gated, step.layer_inputs[:, self._columns], "identity")
        return self._output(gated, residual=x)


class LayerScale(Half):
    """Multiplies a layer's output by its stored scalar."""

    def __init__(self, layer: Weights) -> None:
        self._ops, self._scalar = layer.ops, layer.load("layer_scalar", 1)

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        self._ops.gate(x, self._scalar.expand(len(x), 1), "identity")
        return x
