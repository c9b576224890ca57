from vergence.frontend.grammar.schemas import MAX_TRIED_KEYWORDS, find_too_wide, relax

WIDE = {"properties": {f"p{number}": {} for number in range(520)}}


def test_a_wide_definition_counts_only_if_it_is_referred_to():
    assert not find_too_wide([{"$defs": {"Wide": WIDE}, "type": "string"}])
    assert "520" in find_too_wide([{"$defs": {"Wide": WIDE}, "$ref": "#/$defs/Wide"}])


async def test_a_flood_of_keywords_is_not_tried_one_by_one():
    tried = []

    async def compiles(schema):
        tried.append(schema)
        return False

    await relax([{f"keyword{number}": 1 for number in range(4000)}], compiles)
    assert len(tried) <= MAX_TRIED_KEYWORDS
