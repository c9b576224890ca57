"""A whole model, as the runner sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from ...engine.protocol import MediaSpan
from ...engine.specs import ModelSpec, RopeSpec
from ..layers import StepInputs
from ..layers.layer_inputs import LayerInputs
from ..loading.adapters import Adapters
from ..loading.weights import Weights
from .decoder import Decoder
from .positions import Positions, consecutive_positions
from .vision import VisionEncoder


class LanguageModel(Protocol):
    """What an eager step needs. `Decoder` has these methods' descriptions."""

    @property
    def extra_kv_bytes(self) -> int: ...

    @property
    def layer_inputs(self) -> LayerInputs | None: ...

    def allocate_cache(self, blocks: int, rows: int, window_blocks: int = 0) -> None: ...

    def copy_state(self, source: int, target: int) -> None: ...

    def embed(self, ids: Tensor) -> Tensor: ...

    def cos_sin(
        self, positions: Tensor, prompt_lengths: Tensor | None = None
    ) -> dict[RopeSpec, tuple[Tensor, Tensor]]: ...

    def next_logits(self, x: Tensor, step: StepInputs) -> Tensor: ...

    def hidden_states(self, x: Tensor, step: StepInputs) -> Tensor: ...


@dataclass(frozen=True)
class Network:
    decoder: LanguageModel  # a `Decoder`, if it is recordable
    vision: VisionEncoder | None = None
    positions: Callable[[list[MediaSpan]], Positions] = consecutive_positions
    # Whether a decode step only calls ops and takes views, so that it can be recorded and replayed.
    recordable: bool = True
    # The same for a step with media tokens: not if the host decides which layers those go through.
    records_media: bool = True
    adapters: Adapters = field(default_factory=Adapters)


def find_prefix(weights: Weights, tensor: str, *prefixes: str) -> Weights:
    """The first of the prefixes under which the checkpoint has this tensor, or else the first.

    A family's prefixes depend on the version of transformers that saved the checkpoint.
    """
    found = (prefix for prefix in prefixes if tensor in weights / prefix)
    return weights / next(found, prefixes[0])


def load_text_model(weights: Weights, spec: ModelSpec) -> Network:
    return Network(Decoder(weights / "model", weights / "lm_head", spec.decoder))
