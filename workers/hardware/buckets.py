"""The shapes of step that a GPU captures as graphs."""

from ...engine.protocol import Limits
from ..rows import StepShape

MAX_GRAPH_SEQUENCES = 512
MIN_MIXED_TOKENS, MAX_MIXED_TOKENS = 32, 2048
# Tokens times a rank's weights. An H100 takes longer over more than this than the host does to
# launch a step, so a graph would only add padding.
HOST_BOUND_WORK = 4.2e12


def graph_buckets(most: int, least: int = 1, per_doubling: int = 4) -> list[int]:
    """Sizes at which padding adds at most 1 / `per_doubling`, or else less than `least`."""
    sizes = [min(least, most)]
    while (size := sizes[-1]) < most:
        sizes.append(min(most, size + max((1 << size.bit_length() - 1) // per_doubling, least)))
    return sizes


def decode_shapes(limits: Limits) -> list[StepShape]:
    sizes = graph_buckets(min(limits.step_sequences, MAX_GRAPH_SEQUENCES))
    return [StepShape(size, size) for size in sizes]


def mixed_shapes(limits: Limits, rank_weights: int) -> list[StepShape]:
    """Each has room for a full batch of sequences and one of padding, if it has the tokens."""
    host_bound = int(HOST_BOUND_WORK / rank_weights) // MIN_MIXED_TOKENS * MIN_MIXED_TOKENS
    most = min(max(host_bound, MIN_MIXED_TOKENS), MAX_MIXED_TOKENS, limits.step_tokens)
    sizes = graph_buckets(most, MIN_MIXED_TOKENS, per_doubling=8)
    return [StepShape(n, min(n - 1, limits.step_sequences + 1)) for n in sizes if n > 2]
