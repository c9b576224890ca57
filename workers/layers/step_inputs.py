"""What the decoder's layers are told about a step, besides its hidden states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ...engine.specs import RopeSpec
from ...kernels.ops import PagedBatch


@dataclass(frozen=True, slots=True)
class MediaRows:
    """Consecutive tokens of a step whose embeddings come from one encoder item."""

    rows: slice
    deepstack: Tensor  # [rows, DeepStack layers * width]: the features after the embeddings
    ends_item: bool  # whether the last row is the item's last token


@dataclass(frozen=True, slots=True)
class StepInputs:
    cos_sin: Mapping[RopeSpec, tuple[Tensor, Tensor]]  # each [tokens, rope.pairs]
    batch: PagedBatch
    media: Sequence[MediaRows] = ()  # in order
    layer_inputs: Tensor | None = None  # per-layer embeddings: [tokens, layers * their width]
    # Only in a step that is not recorded: [tokens] and [3, tokens].
    ids: Tensor | None = None
    positions: Tensor | None = None
