import pytest

from vergence.engine.errors import StartupError
from vergence.engine.specs.shards import shard_channels, shard_heads


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (28, 4), (64, 8), (6, 2), (7, 1), (5, 5)])
def test_each_query_head_is_on_one_rank_beside_its_kv_head(heads, kv_heads):
    for ranks in range(1, heads + 1):
        shards = [shard_heads(heads, kv_heads, rank, ranks) for rank in range(ranks)]
        assert [head for shard in shards for head in shard.query] == list(range(heads))
        for query, kv in shards:
            assert {head // (heads // kv_heads) for head in query} == set(kv)
            assert len(query) % len(kv) == 0
    with pytest.raises(StartupError, match=f"--tensor-parallel-size {heads} or less"):
        shard_heads(heads, kv_heads, 0, heads + 1)


def test_an_mlp_is_split_between_quantization_groups():
    assert [shard_channels(231 * 128, rank, 2) for rank in range(2)] == [
        range(116 * 128),
        range(116 * 128, 231 * 128),
    ]
    assert [len(shard_channels(167, rank, 3)) for rank in range(3)] == [56, 56, 55]
