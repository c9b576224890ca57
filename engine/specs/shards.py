"""How tensor parallelism divides heads and channels between ranks. Shards need not be equal."""

from typing import NamedTuple

from ..errors import StartupError

COMMON_GROUP_SIZES = (128, 64, 32, 1)


class HeadShard(NamedTuple):
    query: range
    kv: range


def even_share(count: int, rank: int, ranks: int, unit: int = 1) -> range:
    """A rank's part of `count`, in whole units. The first ranks take the remainder."""
    each, extra = divmod(count // unit, ranks)
    start = rank * each + min(rank, extra)
    return range(start * unit, (start + each + (rank < extra)) * unit)


def shard_channels(channels: int, rank: int, ranks: int) -> range:
    """Splits at the boundaries of quantization groups, if every rank can get a whole group."""
    unit = next(n for n in COMMON_GROUP_SIZES if channels % n == 0 and channels >= n * ranks)
    return even_share(channels, rank, ranks, unit)


def shard_heads(heads: int, kv_heads: int, rank: int, ranks: int) -> HeadShard:
    """Gives a rank whole KV heads, with their query heads.

    With more ranks than KV heads, each KV head is replicated and its query heads are split.
    """
    if ranks > heads:
        raise StartupError(
            f"The model has {heads} attention heads, too few for {ranks} ranks. "
            f"Use --tensor-parallel-size {heads} or less."
        )
    group = heads // kv_heads
    if ranks <= kv_heads:
        kv = even_share(kv_heads, rank, ranks)
        return HeadShard(range(kv.start * group, kv.stop * group), kv)
    ranks_by_head = [even_share(ranks, head, kv_heads) for head in range(kv_heads)]
    head, replicas = next(pair for pair in enumerate(ranks_by_head) if rank in pair[1])
    within = even_share(group, rank - replicas.start, len(replicas))
    return HeadShard(
        range(head * group + within.start, head * group + within.stop), range(head, head + 1)
    )
