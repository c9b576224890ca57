"""A whole model, as the runner sees it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...engine.protocol import MediaSpan
from ...engine.specs import ModelSpec
from ..loading.weights import Weights
from .decoder import Decoder
from .positions import consecutive_positions
from .vision import VisionEncoder


@dataclass(frozen=True)
class Network:
    decoder: Decoder
    vision: VisionEncoder | None = None
    # The rotary positions, [1 or 3, length], of a sequence with these spans.
    positions: Callable[[list[MediaSpan], int], np.ndarray] = consecutive_positions


def locate(weights: Weights, marker: str, *places: str) -> Weights:
    """The first of the places that holds this tensor; failing all, the usual one, which leads.

    Checkpoints of one family differ in these prefixes by the library version that saved them.
    """
    return weights / next((place for place in places if marker in weights / place), places[0])


def load_text_model(weights: Weights, spec: ModelSpec) -> Network:
    return Network(Decoder(weights / "model", weights / "lm_head", spec.decoder))
