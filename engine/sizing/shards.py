"""Which part of a model each rank holds. Shares need not be equal."""

from typing import NamedTuple

from ..errors import StartupError
from ..specs import DecoderSpec

USUAL_GROUP_SIZES = (128, 64, 32, 1)


class Heads(NamedTuple):
    query: range
    kv: range


def even_share(count: int, rank: int, ranks: int, unit: int = 1) -> range:
    """Whole units; the first ranks get one more where they do not divide."""
    each, extra = divmod(count // unit, ranks)
    start = rank * each + min(rank, extra)
    return range(start * unit, (start + each + (rank < extra)) * unit)


def mlp_share(width: int, rank: int, ranks: int) -> range:
    """Cut between quantization groups, wherever there are enough of them."""
    unit = next(size for size in USUAL_GROUP_SIZES if width % size == 0 and width >= size * ranks)
    return even_share(width, rank, ranks, unit)


def head_share(spec: DecoderSpec, rank: int, ranks: int) -> Heads:
    """Whole KV heads with their query heads; or, with more ranks than those, part of one's."""
    if ranks > spec.heads:
        raise StartupError(
            f"The model has {spec.heads} attention heads, too few for {ranks} ranks. "
            f"Use --tensor-parallel-size {spec.heads} or less."
        )
    group = spec.heads // spec.kv_heads
    if ranks <= spec.kv_heads:
        kv = even_share(spec.kv_heads, rank, ranks)
        return Heads(range(kv.start * group, kv.stop * group), kv)
    teams = [even_share(ranks, head, spec.kv_heads) for head in range(spec.kv_heads)]
    head, team = next((head, team) for head, team in enumerate(teams) if rank in team)
    within = even_share(group, rank - team.start, len(team))
    return Heads(
        range(head * group + within.start, head * group + within.stop), range(head, head + 1)
    )
