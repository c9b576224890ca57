"""The gate on reading."""

import pytest

from support.pdfs import pdf
from vergence.bench.pages import read_pages
from vergence.bench.quality.reading import MIN_PAGES, Row, gates, score
from vergence.engine.errors import VergenceError


def test_a_score_ignores_order_and_markup_but_not_lost_or_invented_words():
    layer = "Ofﬁce hours 9 to 5"
    assert score("<text><loc_1><loc_22>5 to 9<fcel>office HOURS</text>", layer) == 1
    assert score("office hours 9", layer) == pytest.approx(2 * 3 / 8)
    assert score(f"{layer} 5 5 5 5 5", layer) == pytest.approx(2 * 5 / 15)


def test_the_gate_needs_enough_pages_and_half_a_point():
    def held(loss, count=MIN_PAGES):
        return all(gates([Row("", 0.9, 0.9 - loss)] * count).values())

    assert held(0.004) and held(-0.1)
    assert not held(0.006) and not held(0, MIN_PAGES - 1)


def test_pages_are_chosen_by_name(tmp_path):
    pages = [lambda canvas, word=word: canvas.drawString(5, 5, word) for word in ("a", "b", "c")]
    (path := tmp_path / "a.pdf").write_bytes(pdf(*pages))
    assert [each.text_layer for each in read_pages([f"{path}#page=2-"])] == ["b", "c"]
    with pytest.raises(VergenceError, match="no page 4"):
        list(read_pages([f"{path}#page=4"]))
