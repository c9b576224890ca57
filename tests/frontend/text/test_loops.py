import random

import pytest

from vergence.frontend.errors import InvalidValue
from vergence.frontend.text.loops import LoopDetector, LoopRule


def first_loop(tokens, given):
    detector = LoopDetector(LoopRule.read(given))
    return next((count for count, token in enumerate(tokens, 1) if detector.push(token)), None)


def test_it_agrees_with_a_plain_search():
    rng = random.Random(0)
    for _ in range(200):
        tokens, count, least = rng.choices(range(2), k=40), rng.randint(2, 4), rng.randint(1, 3)
        ends = (
            end
            for end in range(41)
            for size in range(least, 6)
            if tokens[:end][-size * count :] == tokens[:end][-size:] * count and end >= size
        )
        given = {"min_pattern_size": least, "max_pattern_size": 5, "min_count": count}
        assert first_loop(tokens, given) == next(ends, None)


def test_the_default_lets_empty_rows_through_and_ends_a_runaway():
    empty_row, paragraph = [7] * 9 + [8], list(range(300))
    assert first_loop(empty_row * 40 + paragraph * 3, True) is None
    assert first_loop(empty_row * 99, True) == 512
    assert first_loop(paragraph * 9, True) == 1200


def test_rules_that_are_off_or_wrong():
    for off in (None, False, {}, {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0}):
        assert LoopRule.read(off) is None
    for wrong in ({"max_pattern_size": 4}, {"min_count": 3}):
        with pytest.raises(InvalidValue, match="min_count of at least 2"):
            LoopRule.read(wrong)
