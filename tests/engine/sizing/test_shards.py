from types import SimpleNamespace

import pytest

from vergence.engine.errors import StartupError
from vergence.engine.sizing.shards import head_share, mlp_share


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (28, 4), (64, 8), (6, 2), (7, 1), (5, 5)])
def test_each_query_head_is_on_one_rank_beside_its_kv_head(heads, kv_heads):
    spec = SimpleNamespace(heads=heads, kv_heads=kv_heads)
    for ranks in range(1, heads + 1):
        shares = [head_share(spec, rank, ranks) for rank in range(ranks)]
        assert [head for share in shares for head in share.query] == list(range(heads))
        for query, kv in shares:
            assert {head // (heads // kv_heads) for head in query} == set(kv)
            assert len(query) % len(kv) == 0
    with pytest.raises(StartupError, match=f"--tensor-parallel-size {heads} or less"):
        head_share(spec, 0, heads + 1)


def test_an_mlp_is_cut_between_quantization_groups():
    assert [mlp_share(231 * 128, rank, 2) for rank in range(2)] == [
        range(116 * 128),
        range(116 * 128, 231 * 128),
    ]
    assert [len(mlp_share(167, rank, 3)) for rank in range(3)] == [56, 56, 55]
