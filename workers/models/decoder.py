"""The language model that all families share. Its spec says what each layer is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from ...engine.specs import AttentionSpec, DecoderSpec, DenseMlpSpec, HalfSpec, RopeSpec
from ..layers import Stack, StepInputs, load_norm
from ..layers.attention import Attention
from ..layers.half import DecoderNames, Half
from ..layers.mlp import DenseMlp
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

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        return self.mlp(self.mixer(x, step), step)


class Decoder:
    HALVES: ClassVar[HalfClasses] = {AttentionSpec: Attention, DenseMlpSpec: DenseMlp}

    def __init__(
        self, body: Weights, head: Weights, spec: DecoderSpec, names: DecoderNames = LLAMA
    ) -> None:
        def load_half(half: HalfSpec, index: int) -> Half:
            return self.HALVES[type(half)](half, index, body / "layers", names)

        self._rotaries = {rope: Rotary(rope, body.ops.device) for rope in spec.ropes}
        layers = (
            DecoderLayer(load_half(layer.mixer, index), load_half(layer.mlp, index))
            for index, layer in enumerate(spec.layers)
        )
        self.layers = Stack(layers, body.report_progress)
        norm = load_norm(body / "norm", "rms", spec.width, spec.norm_eps)
        self.vocabulary = VocabularyLayers(body / names.embedding, head, spec, norm)
        self.embed, self.logits = self.vocabulary.embed, self.vocabulary.logits

    @property
    def extra_kv_bytes(self) -> int:
        """For each token, what the KV cache takes beyond what the spec says."""
        return sum(layer.mixer.extra_kv_bytes for layer in self.layers)

    def allocate_cache(self, blocks: int, rows: int) -> None:
        """Makes room for this many KV blocks, and for this many sequences to run at once."""
        for layer in self.layers:
            layer.mixer.allocate_cache(blocks, rows)
            layer.mlp.allocate_cache(blocks, rows)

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
