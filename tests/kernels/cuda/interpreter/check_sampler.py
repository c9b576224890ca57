import numpy as np
import pytest
import torch

from vergence.kernels.checks.trials import SampleTrial
from vergence.kernels.sampling import Draw, DrawSettings


@pytest.mark.parametrize("vocabulary", [5, 301, 9001])
def test_every_setting(backends, vocabulary):
    assert SampleTrial(vocabulary).error(*backends()) == 0


def test_long_histories_and_lists_leave_the_reference_s_logits(backends):
    random = np.random.default_rng(0)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32)

    banned = random.integers(6, size=(1500, 4))
    banned[::2, :2], banned[:, -1] = -1, random.integers(3000, size=1500)
    history = np.concatenate([random.integers(3000, size=2400), random.integers(6, size=300)])
    settings = DrawSettings(
        history=ints(history),
        prompt_length=1100,
        repetition=1.3,
        presence=0.5,
        frequency=0.1,
        ngram_size=3,
        bias_ids=ints(random.permutation(3000)[:2000]),
        biases=torch.randn(2000),
        banned=ints(banned),
        allowed=ints(random.integers(-(2**31), 2**31, 80)),
    )
    draws = [Draw(settings, 2, 2700), Draw(settings, 0, 1101)]
    actual = torch.randn(3, 3010)[:, :3000]
    expected = actual.clone()
    kernels, reference = backends()
    assert torch.equal(kernels.sample(actual, draws, None), reference.sample(expected, draws, None))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("cut", [{}, {"top_p": 0.9}, {"top_k": 5000}, {"top_k": 50}], ids=str)
def test_a_flat_distribution_whose_candidates_fill_several_tiles(backends, cut):
    history = torch.zeros(1, dtype=torch.int32)
    settings = DrawSettings(history=history, prompt_length=1, temperature=2.0, **cut)
    draws = [Draw(settings, row, 1, point) for row, point in enumerate([0, 0.31, 0.77, 1 - 2**-53])]
    logits = torch.randn(4, 10_000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(*(ops.sample(logits.clone(), draws, None) for ops in backends()))
