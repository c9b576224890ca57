"""int8 against float32 on real weights: a shorter form of `vergence bench accuracy`."""

import pytest
import torch

from support.tiny import SMOLVLM
from vergence.bench.quality.accuracy import (
    PASSAGES,
    Comparison,
    Reading,
    Score,
    page_cases,
    photo_case,
    text_case,
)
from vergence.engine.sizing.host import usable_cores
from vergence.kernels.cpu import CpuOps
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT8


def score_modes(cases, *modes):
    """One score over all the cases for each mode."""
    backends = (CpuOps(numerics, usable_cores()) for numerics in (CPU_FLOAT32, *modes))
    comparison = Comparison(SMOLVLM, *backends)
    return [Score.joined(mode) for mode in zip(*map(comparison.score, cases), strict=True)]


@pytest.fixture(scope="module")
def scores():
    """Of the default, and of the default with the int8 KV cache."""
    cases = [
        photo_case("chelsea.png", 512),
        text_case(PASSAGES[0], 20, 512),
        text_case(PASSAGES[1], 13, 512),
    ]
    return score_modes(cases, CPU_INT8, CPU_INT8.with_int8_kv())


@pytest.mark.slow
@pytest.mark.all_cores
def test_int8_stays_near_the_exact_mode(scores):
    for score in scores:
        assert len(score.divergences) >= 200
        assert score.kl <= 0.005
        assert score.agreement >= 0.95  # so few tokens leave the rate uncertain by two points
        assert all(fast.forced >= 0.9 * exact.forced for exact, fast in score.readings)


TIPS_A_TIE = pytest.mark.xfail(
    reason="The exact mode prefers transcribing this page to describing it by 0.1 in logprob. "
    "The int8 KV cache can move that by 0.3.",
    strict=False,
)


@pytest.mark.slow
@pytest.mark.all_cores
@pytest.mark.parametrize("mode", [0, pytest.param(1, marks=TIPS_A_TIE)], ids=["default", "int8 KV"])
def test_int8_transcribes_a_clear_page_as_well_when_free_running(scores, mode):
    exact, fast = scores[mode].readings[0]
    assert fast.free >= 0.9 * exact.free


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_the_default_passes_the_benchmark_s_gates_on_all_its_pages():
    """Only the mean can be gated: one changed token may move a hard page's score by 50 points."""
    (score,) = score_modes(page_cases(), CPU_INT8)
    assert len(score.readings) == 32
    assert [gate for gate, held in score.gates.items() if not held] == [], score.mean_readings


def test_worse_free_running_transcription_fails_whatever_the_other_figures():
    pages = [(Reading(forced=0.9, free=0.74), Reading(forced=0.9, free=0.71))]
    gates = Score(torch.zeros(1000), torch.ones(1000), pages).gates
    assert [gate for gate, held in gates.items() if not held] == ["reads as well, free-running"]
