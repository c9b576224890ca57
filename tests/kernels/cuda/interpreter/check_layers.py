import pytest
import torch

from vergence.kernels.checks.random_inputs import Scheme
from vergence.kernels.checks.trials import (
    CacheTrial,
    DeltaNetTrial,
    ExpertsTrial,
    GateTrial,
    LoraTrial,
    NormTrial,
)
from vergence.kernels.lora import Segment
from vergence.kernels.ops import Mask

STEPS = ((80, 1), (3, 1), (1, 1))


@pytest.mark.parametrize(
    "scheme", [None, Scheme(4, 32, zeros=True), Scheme(8, 128), Scheme(8, 128, fp8=True)], ids=str
)
def test_experts(assert_agrees, scheme):
    assert_agrees(ExpertsTrial(128, 128, 2, schemes=(scheme, scheme), batches=(1, 20)))


@pytest.mark.parametrize(("gpu", "dtype"), [("hopper", torch.float16), ("turing", torch.float32)])
def test_the_delta_net(assert_agrees, gpu, dtype):
    assert_agrees(DeltaNetTrial(1, 2, 32, 64, 4), gpu, dtype)


@pytest.mark.parametrize(
    ("inputs", "activation", "gated"),
    [(1100, None, False), (70, "gelu", False), (70, "silu", True)],
)
def test_lora(assert_agrees, inputs, activation, gated):
    segments = Segment(0, 70, 0), Segment(90, 100, 1)
    assert_agrees(LoraTrial(inputs, 100, 20, segments, activation, gated, batches=(19,)))


def test_gates_and_added_norms(assert_agrees):
    assert_agrees(GateTrial(70, 1, "sigmoid"))
    assert_agrees(GateTrial(70, 70, "silu"))
    assert_agrees(GateTrial(70, 70, "gelu_tanh"))
    assert_agrees(NormTrial("rms", (3, 70), adds=True))


@pytest.mark.parametrize("mask", [Mask(5), Mask(150, True), Mask(0, True, 2.0)], ids=str)
def test_masks(assert_agrees, mask):
    assert_agrees(CacheTrial(2, 1, 16, mask=mask, steps=STEPS))


def test_the_widest_heads(assert_agrees):
    assert_agrees(CacheTrial(2, 1, 512, steps=((20,), (1,))), "ampere")
