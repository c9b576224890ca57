"""Linear layers whose weights a checkpoint has quantized."""

from dataclasses import replace

import pytest
import torch

from vergence.kernels.ops import LinearSpec, Norm
from vergence.kernels.quantized import QuantizedWeight
from vergence.kernels.reference import ReferenceOps

EMULATE = True
pytestmark = pytest.mark.parametrize("bits", [4, 8])


def weight_of(bits, outputs, inputs, group, symmetric=False, shuffled=False):
    half_range, groups = 1 << bits - 1, (outputs, inputs // group)
    return QuantizedWeight(
        bits,
        torch.randint(-half_range, half_range, (outputs, inputs), dtype=torch.int8),
        (torch.randn(groups) / half_range / inputs**0.5),
        None if symmetric else torch.randint(-half_range, half_range, groups, dtype=torch.int8),
        torch.randperm(inputs) if shuffled else None,
    )


def run(ops, weight, x, norm=None, **options):
    spec = LinearSpec(weight, torch.linspace(-1, 1, weight.shape[0]), "decoder", **options)
    return ops.linear(x, ops.pack_linear(spec), norm)


def assert_dequantized(ops, weight, x, norm=None, **options):
    expected = run(ReferenceOps(), weight.dequantize(), x, norm, **options)
    error = (run(ops, weight, x, norm, **options) - expected).abs().max() / expected.abs().max()
    assert error < (0.02 if ops.numerics.integer_matmul else 2e-5)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "group"),
    [
        (1, 1, 1, 1),
        (1, 70, 384, 128),
        (7, 17, 96, 32),
        (13, 33, 192, 64),
        (5, 40, 72, 8),
        (110, 31, 576, 576),
        (3, 64, 333, 333),
    ],
)
def test_any_shape_matches_its_dequantized_form(ops, bits, rows, outputs, inputs, group, shuffled):
    weight = weight_of(bits, outputs, inputs, group, symmetric=rows > 10, shuffled=shuffled)
    assert_dequantized(ops, weight, torch.randn(rows, inputs + 3)[:, 2:-1])


def test_the_norm_comes_before_the_act_order_permutation(ops, bits):
    weight, norm = (
        weight_of(bits, 74, 256, 64, shuffled=True),
        Norm("rms", torch.rand(256), None, 0),
    )
    assert_dequantized(ops, weight, torch.randn(9, 256), norm, activation="silu", gated=True)


@pytest.mark.parametrize("sign", [-1, 1])
def test_full_range_operands_do_not_saturate(ops, bits, sign):
    weight, half_range = weight_of(bits, 8, 256, 128), 1 << bits - 1
    weight.codes.fill_(half_range - 1)
    weight.zeros.fill_(-half_range)
    assert_dequantized(ops, weight, torch.full((2, 256), float(sign)))


@pytest.mark.parametrize("group", [32, 128])
def test_a_row_does_not_depend_on_its_batch(ops, bits, group):
    packed = ops.pack_linear(LinearSpec(weight_of(bits, 70, 384, group), None, "decoder"))
    x = torch.randn(110, 384)
    whole = ops.linear(x, packed)
    for size in [*range(1, 14), 97]:
        assert torch.equal(torch.cat([ops.linear(part, packed) for part in x.split(size)]), whole)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_corrupts_its_own_row_or_column(ops, bits, poison):
    weight, x = weight_of(bits, 5, 128, 64), torch.randn(3, 128)
    weight.scales[4, 1] = x[1, 127] = poison
    finite = [[row != 1 and column != 4 for column in range(5)] for row in range(3)]
    assert run(ops, weight, x).isfinite().tolist() == finite


def test_weights_stay_packed(ops, bits):
    packed = ops.pack_linear(LinearSpec(weight_of(bits, 64, 4096, 128), None, "decoder"))
    assert 8 * packed.memory.nbytes / (64 * 4096) == pytest.approx(bits + 0.25, abs=0.02)


def test_the_reference_keeps_weights_packed_too(bits):
    weight = weight_of(bits, 6, 27, 9, shuffled=True)
    held = ReferenceOps().pack_linear(LinearSpec(weight, None, "decoder")).weight
    assert held.codes.nbytes == 6 * (14 if bits == 4 else 27)
    assert_dequantized(ReferenceOps(), weight, torch.randn(2, 27))


def test_inconsistent_weights_are_refused(ops, bits):
    weight = weight_of(bits, 4, 64, 32)
    for change, message in [
        ({"order": torch.arange(1, 65)}, "each of the 64 inputs"),
        ({"scales": torch.ones(4, 3)}, "do not divide"),
        ({"zeros": weight.zeros[:3]}, "zeros must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(ops, replace(weight, **change), torch.ones(1, 64))
