"""The language model that all families share. Its spec says what each layer is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from ...engine.specs import (
    AttentionSpec,
    DecoderSpec,
    DeltaNetSpec,
    DenseMlpSpec,
    HalfSpec,
    MoeSpec,
    RopeSpec,
)
from ...engine.specs.decoder import LayerInputSpec, NormedMoeSpec
from ..layers import Stack, StepInputs
from ..layers.attention import Attention
from ..layers.delta_net import DeltaNet
from ..layers.half import DecoderNames, Half
from ..layers.layer_inputs import LayerInput, LayerInputs, LayerScale
from ..layers.mlp import DenseMlp
from ..layers.moe import Moe, NormedMoe
from ..layers.rotary import Rotary
from ..layers.vocabulary import VocabularyLayers
from ..loading.weights import Weights

# The class of half that runs each class of spec.
HalfClasses = Mapping[type[HalfSpec], Callable[[Any, int, Weights, DecoderNames], Half]]

LLAMA = DecoderNames()


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    mixer: Half
    mlp: Half
    extras: Sequence[Half] = ()  # which keep no state

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        x = self.mlp(self.mixer(x, step), step)
        for extra in self.extras:
            x = extra(x, step)
        return x


class Decoder:
    HALVES: ClassVar[HalfClasses] = {
        AttentionSpec: Attention,
        DeltaNetSpec: DeltaNet,
        DenseMlpSpec: DenseMlp,
        LayerInputSpec: LayerInput,
        MoeSpec: Moe,
        NormedMoeSpec: NormedMoe,
    }

    def __init__(
        self, body: Weights, head: Weights, spec: DecoderSpec, names: DecoderNames = LLAMA
    ) -> None:
        def load_half(half: HalfSpec, index: int) -> Half:
            return self.HALVES[type(half)](half, index, body / "layers", names)

        self._rotaries = {rope: Rotary(rope, body.ops.device) for rope in spec.ropes}
        layers: list[DecoderLayer] = []
        for index, layer in enumerate(spec.layers):
            mixer, mlp = load_half(layer.mixer, index), load_half(layer.mlp, index)
            if isinstance(layer.mixer, AttentionSpec) and layer.mixer.kv_layer is not None:
                owner = layers[layer.mixer.kv_layer].mixer
                assert isinstance(mixer, Attention) and isinstance(owner, Attention)
                mixer.use_cache_of(owner)
            extras = [load_half(layer.layer_input, index)] if layer.layer_input else []
            extras += [LayerScale(body / "layers" / index)] if layer.scaled else []
            layers.append(DecoderLayer(mixer, mlp, extras))
        self.layers = Stack(layers, body.report_progress)
        norm = names.load_norm(body / "norm", spec.width, spec.norm_eps)
        self.vocabulary = VocabularyLayers(body / names.embedding, head, spec, norm)
        self.embed, self.logits = self.vocabulary.embed, self.vocabulary.logits
        self.layer_inputs = (
            LayerInputs(body, spec, names, self.vocabulary) if spec.layer_inputs_width else None
        )

    @property
    def extra_kv_bytes(self) -> int:
        """For each token, what the KV cache takes beyond what the spec says."""
        return sum(layer.mixer.extra_kv_bytes for layer in self.layers)

    def allocate_cache(self, blocks: int, rows: int, window_blocks: int = 0) -> None:
        """Makes room for this many KV blocks, and for this many sequences to run at once."""
        for layer in self.layers:
            layer.mixer.allocate_cache((layer.mixer.windowed and window_blocks) or blocks, rows)
            layer.mlp.allocate_cache(blocks, rows)

    def copy_state(self, source: int, target: int) -> None:
        """Copies one row's recurrent state to another row."""
        for layer in self.layers:
            layer.mixer.copy_state(source, target)

    def cos_sin(
        self, positions: Tensor, prompt_lengths: Tensor | None = None
    ) -> dict[RopeSpec, tuple[Tensor, Tensor]]:
        """The RoPE tables of a step, one for each distinct spec. See `Rotary` for the arguments."""
        return {rope: rotary(positions, prompt_lengths) for rope, rotary in self._rotaries.items()}

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        """From embeddings [tokens, width], which it overwrites, to hidden states for `logits`."""
        for layer in self.layers:
            x = layer(x, step)
        return x

    def next_logits(self, x: Tensor, step: StepInputs) -> Tensor:
        """After each sequence's last token."""
        return self.logits(self(x, step).index_select(0, step.batch.last_tokens))

    def hidden_states(self, x: Tensor, step: StepInputs) -> Tensor:
        """Of every token, after the final norm."""
        return self.vocabulary.normalize(self(x, step))
