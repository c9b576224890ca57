"""A whole model, as the runner sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from ...engine.protocol import MediaSpan
from ...engine.specs import ModelSpec
from ..loading.weights import Weights
from .decoder import Decoder
from .positions import Positions, consecutive_positions
from .vision import VisionEncoder


@dataclass(frozen=True)
class Network:
    decoder: Decoder
    vision: VisionEncoder | None = None
    positions: Callable[[list[MediaSpan]], Positions] = consecutive_positions
    # Whether a decode step only calls ops and takes views, so that it can be recorded and replayed.
    recordable: bool = True
    # The same for a step with media tokens: not if the host decides which layers those go through.
    records_media: bool = True


def find_prefix(weights: Weights, tensor: str, *prefixes: str) -> Weights:
    """The first of the prefixes under which the checkpoint has this tensor, or else the first.

    A family's prefixes depend on the version of transformers that saved the checkpoint.
    """
    found = (prefix for prefix in prefixes if tensor in weights / prefix)
    return weights / next(found, prefixes[0])


def load_text_model(weights: Weights, spec: ModelSpec) -> Network:
    return Network(Decoder(weights / "model", weights / "lm_head", spec.decoder))
