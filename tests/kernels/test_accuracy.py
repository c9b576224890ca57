"""The accuracy bound on real weights: a short form of `vergence bench accuracy`."""

import pytest
import torch

from support.tiny import SMOLVLM
from vergence.bench.quality.accuracy import (
    PASSAGES,
    Comparison,
    Reading,
    Score,
    photo_case,
    text_case,
)
from vergence.engine.sizing.host import usable_cores
from vergence.kernels.cpu import CpuOps
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT8


@pytest.fixture(scope="module")
def scores():
    """Of the default, and of the default with the int8 KV cache."""
    exact, default = (CpuOps(each, usable_cores()) for each in (CPU_FLOAT32, CPU_INT8))
    comparison = Comparison(
        SMOLVLM, exact, default, CpuOps(CPU_INT8.with_int8_kv(), usable_cores())
    )
    cases = [
        photo_case("chelsea.png", 512),
        text_case(PASSAGES[0], 20, 512),
        text_case(PASSAGES[1], 13, 512),
    ]
    return [Score.joined(mode) for mode in zip(*map(comparison.score, cases), strict=True)]


def test_int8_stays_near_the_exact_mode(scores):
    for score in scores:
        assert len(score.divergences) >= 200
        assert score.kl <= 0.005
        assert score.agreement >= 0.95  # so few tokens leave the rate uncertain by two points
        assert all(fast.forced >= 0.9 * exact.forced for exact, fast in score.readings)


KNOWN_SHORTFALL = pytest.mark.xfail(
    reason="Both modes invent text for this page, and int8's invention is further from it"
)


@pytest.mark.parametrize("page", [0, pytest.param(1, marks=KNOWN_SHORTFALL)])
def test_int8_reads_each_page_as_well_when_left_to_itself(scores, page):
    for score in scores:
        exact, fast = score.readings[page]
        assert fast.free >= 0.9 * exact.free


def test_worse_free_reading_fails_whatever_the_other_figures():
    pages = [(Reading(forced=0.9, free=0.74), Reading(forced=0.9, free=0.71))]
    gates = Score(torch.zeros(1000), torch.ones(1000), pages).gates
    assert [gate for gate, held in gates.items() if not held] == ["reads as well, free-running"]
