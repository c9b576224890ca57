"""PyTorch's fused attention has no CPU kernels, so these follow its documented arguments."""

from itertools import count, pairwise

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from vergence.kernels.checks.trials import AttentionTrial, CacheTrial
from vergence.kernels.cuda import GpuInfo, attention_choice
from vergence.kernels.cuda.attention_choice import AttentionKernels


def attend(q, k, v, query_starts=None, key_starts=None, causal=False):
    """Each is [batch, tokens, heads, dim]."""
    if query_starts is not None:
        runs = zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True)
        return torch.cat([attend(q[:, a:b], k[:, c:d], v[:, c:d]) for (a, b), (c, d) in runs], 1)
    assert q.shape[2] == k.shape[2]
    mask = causal_lower_right(q.shape[1], k.shape[1])._materialize() if causal else None
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask).transpose(
        1, 2
    )


@pytest.fixture
def calls(monkeypatch):
    calls, nothing = [], torch.empty(0)

    def flash(q, k, v, query_starts, key_starts, *_, **__):
        calls.append("flash")
        return attend(q[None], k[None], v[None], query_starts, key_starts)[0], *[nothing] * 4

    def efficient(q, k, v, bias, query_starts, key_starts, most_q, most_k, dropout, mask, *_, **__):
        calls.append("efficient")
        return attend(q, k, v, query_starts, key_starts, mask == 2), *[nothing] * 3, 0, 0

    for name in ("SAMPLE_TOKENS", "SAMPLE_QUERIES", "SAMPLE_HEADS"):
        monkeypatch.setattr(attention_choice, name, 16)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", flash, "CPU")
    library.impl("_efficient_attention_forward", efficient, "CPU")
    yield calls
    library._destroy()


def with_times(backends, gpu, *seconds):
    """Back ends whose candidates take these times: Triton's first."""
    (kernels, reference), turns = backends(gpu), count()

    def timer(run):
        run()
        return seconds[next(turns)]

    card = GpuInfo(75 if gpu == "turing" else 80, 8, 64 * 1024)
    kernels._attention = AttentionKernels(card, kernels.dtype, kernels.device, timer)
    return kernels, reference


@pytest.mark.parametrize(
    ("seconds", "winner"), [((2, 1, 3), "flash"), ((2, 3, 1), "efficient"), ((2, 1.9, 3), None)]
)
def test_long_runs_take_the_fastest_kernel(backends, calls, seconds, winner):
    kernels, reference = with_times(backends, "ampere", *seconds)
    trial = AttentionTrial(2, 2, 16, batches=((300, 257), (64, 16)))
    assert trial.error(kernels, reference) <= trial.tolerance(kernels)
    assert calls[2:] == ([winner] * 2 if winner else [])  # the long runs and the piece


def test_a_kernel_that_refuses_is_left_out(backends):
    kernels, reference = with_times(backends, "ampere", 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_choice, "SAMPLE_TOKENS", 16)
        trial = AttentionTrial(1, 1, 16, batches=((300,),))
        assert trial.error(kernels, reference) <= trial.tolerance(kernels)


@pytest.mark.parametrize(("gpu", "gathers"), [("turing", True), ("ampere", False)])
def test_turing_prefills_on_gathered_keys(backends, calls, gpu, gathers):
    kernels, reference = with_times(backends, gpu, 9, 1)
    trial = CacheTrial(4, 2, 16, steps=((50, 1, 15), (1, 37, 1)))
    assert trial.error(kernels, reference) <= trial.tolerance(kernels)
    assert len(calls) == (4 if gathers else 0)  # the timing, and then three prefills
