"""The sharding checks and helpers that code outside the model uses."""

from ..specs import DecoderSpec
from ..specs.shards import even_share

__all__ = ["even_share", "head_share"]


def head_share(decoder: DecoderSpec, rank: int, ranks: int) -> None:
    decoder.check_tensor_parallel_size(ranks)
