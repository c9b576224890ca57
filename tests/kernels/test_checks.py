"""The trials and the fallback, on back ends that need no Triton."""

import inspect
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from vergence.kernels.checks import trials
from vergence.kernels.checks.checked import TrialError, with_fallback
from vergence.kernels.checks.random_inputs import RandomInputs, Scheme
from vergence.kernels.checks.trials import (
    GUARDS,
    LAYER_TRIALS,
    AttentionTrial,
    CacheTrial,
    DeltaNetTrial,
    ExpertsTrial,
    GateTrial,
    LinearTrial,
    LoraTrial,
    NormTrial,
    RotaryTrial,
    SampleTrial,
)
from vergence.kernels.cpu.native import ffi
from vergence.kernels.lora import Segment
from vergence.kernels.ops import LinearSpec, Ops
from vergence.kernels.reference import ReferenceOps
from vergence.kernels.sampling import TABLE_ROW, DrawSettings

REFERENCE = ReferenceOps()
LINEAR = LinearTrial(66, 300, None, True, "silu", True)
TRIAL_OF_OP = {
    "normalize": NormTrial("layer", (3, 24)),
    "apply_rope": RotaryTrial(3, 24),
    "attention": AttentionTrial(4, 2, 24),
    "rope_and_cache": CacheTrial(4, 2, 24, allow_int8=False),
    "paged_attention": CacheTrial(4, 2, 24, allow_int8=False),
    "sample": SampleTrial(1000),
    "linear": LINEAR,
    "lora": LoraTrial(70, 300, 8, (Segment(0, 300, 0),), "silu", True),
    "experts": ExpertsTrial(300, 40, 2),
    "gate": GateTrial(70, 70, "silu"),
    "delta_net": DeltaNetTrial(2, 4, 24, 64, 4),
}
OTHERS = [
    ExpertsTrial(256, 64, 8, "gelu_tanh", (Scheme(4, 64, zeros=True, order=True), Scheme(8, 32))),
    GateTrial(70, 1, "sigmoid"),
    GateTrial(70, 70, "identity"),
    DeltaNetTrial(1, 3, 128, 128, 2),
    LinearTrial(66, 300),  # whose rows can be read back
    SampleTrial(152_064),
    LinearTrial(66, 300, Scheme(8, 128, fp8=True, fp8_activations=True, offset=9)),
    LinearTrial(66, 256, Scheme(4, 64, zeros=True, order=True)),
    LinearTrial(66, 256, Scheme(8, 256, int8_activations=True)),
]


def wrong_at(name, calls):
    """A back end whose op corrupts its first argument, and notes each call."""

    def wrong(self, x, *arguments):
        calls.append(name)
        return getattr(ReferenceOps, name)(self, x.mul_(2).add_(x.roll(1, -1)), *arguments)

    return type("Wrong", (ReferenceOps,), {name: wrong})()


class Graphs:
    def warm_up(self, forward):
        return forward()

    def capture(self, forward, like):
        return "a graph"


@pytest.mark.parametrize("trial", [*dict.fromkeys(TRIAL_OF_OP.values()), *OTHERS], ids=str)
def test_the_cpu_kernels_pass_the_trials(ops, trial):
    assert trial.error(ops, REFERENCE) <= trial.tolerance(ops)


@pytest.mark.parametrize(
    "field",
    [
        *("repetition", "presence", "frequency", "ngram_size", "stop_ids", "biases", "banned"),
        *("allowed", "temperature", "top_k", "top_p", "min_p"),
    ],
)
def test_a_sampler_that_ignores_any_setting_fails_its_trial(field):
    class Forgetful(ReferenceOps):
        def sample(self, logits, draws, bitmask):
            forgotten = {field: getattr(DrawSettings, field)}
            draws = [each._replace(settings=replace(each.settings, **forgotten)) for each in draws]
            return super().sample(logits, draws, bitmask)

    trial = SampleTrial(5000)
    assert trial.error(Forgetful(), REFERENCE) > trial.tolerance(REFERENCE)


def test_the_draw_table_has_the_layout_of_its_c_struct():
    fields = [(name, field.offset) for name, field in ffi.typeof("Draw").fields]
    assert fields == [(name, offset) for name, (_, offset) in TABLE_ROW.fields.items()]


def test_every_op_has_a_trial():
    guarded = {*GUARDS, *LAYER_TRIALS, *(f"pack_{name}" for name in LAYER_TRIALS)}
    guarded |= {name for trial in LAYER_TRIALS.values() for name in trial.readers}
    assert guarded == Ops.__abstractmethods__ - {"allocate_cache"}
    assert TRIAL_OF_OP.keys() == {*GUARDS, *LAYER_TRIALS}


@pytest.mark.parametrize("name", GUARDS)
def test_a_guard_takes_the_arguments_of_its_op(name):
    expected = inspect.signature(getattr(REFERENCE, name)).parameters
    assert [*inspect.signature(GUARDS[name].sizes).parameters] == [*expected]


@pytest.mark.parametrize(("name", "trial"), TRIAL_OF_OP.items())
def test_a_wrong_op_is_tried_once_and_never_serves(name, trial, caplog):
    ops = with_fallback(wrong_at(name, calls := []), lambda: None, None)
    assert trial.error(ops, REFERENCE) == 0
    assert calls
    calls.clear()
    assert trial.error(ops, REFERENCE) == 0
    assert not calls
    (warning,) = caplog.messages
    assert repr(trial) in warning


@pytest.mark.parametrize(("name", "trial"), TRIAL_OF_OP.items())
def test_a_correct_op_serves(name, trial, caplog):
    calls = []

    def counted(self, *arguments):
        calls.append(name)
        return getattr(ReferenceOps, name)(self, *arguments)

    ops = with_fallback(type("Correct", (ReferenceOps,), {name: counted})(), lambda: None, None)
    list(trial.run(ops))
    calls.clear()
    assert trial.error(ops, REFERENCE) == 0
    assert calls
    assert not caplog.records


@pytest.mark.parametrize(("name", "trial"), TRIAL_OF_OP.items())
def test_only_a_fallback_that_syncs_with_the_host_prevents_graph_capture(name, trial):
    ops = with_fallback(wrong_at(name, []), lambda: None, Graphs())
    syncs = name in ("attention", "rope_and_cache", "paged_attention", "experts", "delta_net")
    syncs |= name == "lora"
    assert (ops.record(lambda: list(trial.run(ops))) != "a graph") == syncs
    assert ops.record(lambda: None) == "a graph"


def test_a_norm_too_wide_for_the_layer_s_trial_gets_its_own(monkeypatch, caplog):
    monkeypatch.setattr(trials.linear, "MAX_FUSED_NORM_WIDTH", 8)
    ops, random = (
        with_fallback(wrong_at("normalize", []), lambda: None, None),
        RandomInputs(REFERENCE),
    )
    spec = LinearSpec(random.normal(4, 16), None, "decoder")
    x, norm = random.normal(2, 16), random.norm("rms", 16)
    expected = REFERENCE.linear(x, REFERENCE.pack_linear(spec), norm)
    assert torch.equal(ops.linear(x, ops.pack_linear(spec), norm=norm), expected)
    assert "NormTrial" in caplog.text


def refuse(*arguments):
    raise RuntimeError("not implemented")


def test_a_kernel_that_raises_is_replaced(caplog):
    ops = with_fallback(type("Broken", (ReferenceOps,), {"normalize": refuse})(), lambda: 0, None)
    assert TRIAL_OF_OP["normalize"].error(ops, REFERENCE) == 0
    assert "RuntimeError: not implemented" in caplog.text


def test_a_kernel_is_not_blamed_when_the_reference_raises(monkeypatch, caplog):
    kernels = type("Correct", (ReferenceOps,), {"normalize": ReferenceOps.normalize})()
    monkeypatch.setattr(ReferenceOps, "normalize", refuse)
    with pytest.raises(TrialError, match=r"NormTrial.* fails on PyTorch .*not implemented"):
        list(TRIAL_OF_OP["normalize"].run(with_fallback(kernels, lambda: None, None)))
    assert not caplog.records


def test_the_reference_is_not_blamed_when_a_kernel_destroys_the_context(monkeypatch):
    kernels = type("Broken", (ReferenceOps,), {"normalize": refuse})()
    monkeypatch.setattr(ReferenceOps, "normalize", refuse)
    monkeypatch.setattr(torch.cpu, "synchronize", Mock(side_effect=RuntimeError("illegal address")))
    with pytest.raises(RuntimeError, match="illegal address"):
        list(TRIAL_OF_OP["normalize"].run(with_fallback(kernels, lambda: None, None)))
