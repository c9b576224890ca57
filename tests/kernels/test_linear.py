import pytest
import torch

from vergence.kernels.cpu import CpuOps
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT4, CPU_INT8
from vergence.kernels.ops import LinearSpec, Norm
from vergence.kernels.reference import ReferenceOps

REFERENCE = ReferenceOps()
EMULATE = True


def layer(inputs, outputs, role="decoder", dtype=torch.float32, **options):
    weight = torch.randn(outputs, inputs) / inputs**0.5
    return LinearSpec(weight.to(dtype), torch.randn(outputs).to(dtype), role, **options)


def norm_of(kind, width):
    bias = torch.randn(width) if kind == "layer" else None
    return Norm(kind, 1 + 0.2 * torch.randn(width), bias, 1e-5)


def run(ops, spec, x, norm=None, residual=None):
    return ops.linear(x, ops.pack_linear(spec), norm, residual)


def assert_near(ops, actual, expected):
    assert actual.shape == expected.shape
    error = (actual - expected).abs().max() / expected.abs().max().clamp(min=1)
    assert error < (0.04 if ops.numerics == CPU_INT8 else 1e-5)


@pytest.mark.parametrize("role", ["decoder", "vision", "connector"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 1, 1), (1, 576, 341), (7, 48, 17), (33, 100, 65), (205, 768, 40), (110, 4304, 31)],
)
def test_any_shape_matches_the_reference(ops, role, rows, inputs, outputs):
    spec, x = layer(inputs, outputs, role), torch.randn(rows, inputs + 3)[:, 2:-1]
    assert_near(ops, run(ops, spec, x), run(REFERENCE, spec, x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_weights_may_be_stored_in_any_float_type(ops, dtype):
    spec, x = layer(75, 37, dtype=dtype), torch.randn(5, 75)
    assert_near(ops, run(ops, spec, x), run(REFERENCE, spec, x))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
@pytest.mark.parametrize(("gated", "kind"), [(False, "layer"), (True, "rms")])
def test_norm_activation_and_residual_are_fused(ops, activation, gated, kind):
    spec, norm = layer(90, 74, activation=activation, gated=gated), norm_of(kind, 90)
    x, around = 3 * torch.randn(19, 90) + 1, torch.randn(19, 100)
    before, width = around.clone(), 37 if gated else 74
    residual = around[:, :width]
    expected = run(REFERENCE, spec, x, norm, residual.clone())
    assert run(ops, spec, x, norm, residual) is residual
    assert_near(ops, residual, expected)
    assert torch.equal(around[:, width:], before[:, width:])


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
def test_activations_hold_over_the_whole_range(isa, activation):
    spec = LinearSpec(torch.ones(1, 1), None, "decoder", activation)
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e9, -200, 0, 200, 1e9])])[:, None]
    actual = run(CpuOps(CPU_FLOAT32, 1, isa), spec, x)
    torch.testing.assert_close(actual, run(REFERENCE, spec, x), atol=2e-6, rtol=2e-6)


def test_an_outlier_does_not_round_its_neighbours_away(ops):
    spec, x = layer(64, 256), torch.randn(50, 64)
    x[:, 5], spec.weight[:, 5] = 100, 0
    error = run(ops, spec, x) - run(REFERENCE, spec, x)
    assert error.std() < 0.17  # plain int8 rounds in steps of 100 / 127, and gives 0.23


@pytest.mark.parametrize("clue", ["huge weight", "small column"])
def test_a_massive_channel_is_found_and_kept_in_float(ops, clue):
    spec, x = layer(300, 256), torch.randn(50, 300)
    x[:, 299] = 1000
    if clue == "huge weight":
        spec.weight[7, 299] = 1
    else:
        spec.weight[:, 299] /= 10
    kept = x.clone()
    error = run(ops, spec, x) - run(REFERENCE, spec, x)
    assert error.std() < 0.15
    assert torch.equal(x, kept)


def test_a_non_finite_value_propagates_from_every_input(ops):
    spec, poison = layer(256, 256), torch.diag(torch.full((256,), torch.inf))
    assert not run(ops, spec, poison).isfinite().any()
    spec.weight.add_(poison)
    assert not run(ops, spec, torch.randn(1, 256)).isfinite().any()


@pytest.mark.parametrize("role", ["decoder", "vision"])
def test_full_range_operands_do_not_saturate(ops, role):
    x = torch.cat([torch.eye(64), -torch.eye(64), torch.ones(1, 64), torch.zeros(1, 64)])
    spec = LinearSpec(x, None, role)  # once rotated, every value has the largest magnitude
    assert_near(ops, run(ops, spec, x[:128]), run(REFERENCE, spec, x[:128]))
    assert not run(ops, spec, x[-1:]).any()


@pytest.mark.parametrize("role", ["decoder", "vision"])
@pytest.mark.parametrize("size", [1e-22, 1e-12, 1, 1e12])
def test_sums_of_aligned_operands_do_not_wrap(ops, role, size):
    """Each row meets itself and its negative, the worst case for sums in int16."""
    signs = torch.tensor([(-1) ** (i & i >> 3 & 7).bit_count() for i in range(64)])
    hadamard = torch.tensor([[(-1) ** (i & j).bit_count() for i in range(64)] for j in range(64)])
    rotated = torch.randn(96, 64) * (torch.rand(96, 64) < torch.linspace(0.02, 1, 96)[:, None])
    rotated[:32] = rotated[:32].sign()
    rotated[:, 0] = 1
    x = (rotated @ hadamard.float()) * signs / 8
    actual = run(ops, LinearSpec(torch.cat([x, -x]), None, role), x * size) / size
    lengths = x.norm(dim=1)
    error = (actual - x @ torch.cat([x, -x]).T) / (lengths[:, None] * lengths.repeat(2))
    assert error.abs().max() < (0.02 if size > 1e-15 else 1.001)  # the tiniest may round to zero


@pytest.mark.parametrize(("rows", "inputs"), [(1, 576), (21, 100), (110, 2048)])
def test_int4_is_as_near_as_four_bits_allow(isa, rows, inputs):
    ops, spec, x = CpuOps(CPU_INT4, 2, isa), layer(inputs, 200), torch.randn(rows, inputs)
    packed = ops.pack_linear(spec)
    y = ops.linear(x, packed)
    # The best uniform 4-bit grid for one normal distribution leaves 0.107 of its deviation.
    assert 0.07 < (y - run(REFERENCE, spec, x)).std() < 0.11
    stored = ops.weight_rows(torch.arange(200), packed)
    assert (stored - spec.weight).std() * inputs**0.5 < 0.105
    assert (y - x @ stored.T - spec.bias).std() < 0.01  # the rest is the activations' rounding
    assert torch.equal(torch.cat([ops.linear(part, packed) for part in x.split(5)]), y)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_int4_keeps_zeros_and_does_not_hide_a_non_finite_weight(isa, poison):
    spec = LinearSpec(torch.randn(3, 200), None, "decoder")
    spec.weight[0], spec.weight[1, 199] = 0, poison
    zero, poisoned, plain = run(CpuOps(CPU_INT4, 1, isa), spec, torch.randn(1, 200))[0]
    assert (zero.item(), poisoned.isfinite(), plain.isfinite()) == (0, False, True)


@pytest.mark.parametrize("role", ["decoder", "vision"])
def test_a_row_does_not_depend_on_its_batch(ops, role):
    packed = ops.pack_linear(layer(500, 70, role, activation="silu", gated=True))
    x, norm = torch.randn(230, 500), norm_of("rms", 500)
    whole = ops.linear(x, packed, norm)
    for size in [*range(1, 14), 32, 97]:
        assert torch.equal(torch.cat([ops.linear(p, packed, norm) for p in x.split(size)]), whole)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("kind", [None, "rms", "layer"])
@pytest.mark.parametrize("activation", [None, "silu", "gelu", "gelu_tanh"])
def test_a_non_finite_input_corrupts_its_row_and_no_other(ops, poison, kind, activation):
    x = torch.randn(5, 130)
    x[1, 0] = x[3, 129] = poison
    y = run(ops, layer(130, 21, activation=activation), x, kind and norm_of(kind, 130))
    assert y[::2].isfinite().all()
    assert not y[1::2].isfinite().any()


def test_a_non_finite_weight_corrupts_its_column(ops):
    spec = layer(70, 9)
    spec.weight[4, 69] = torch.nan
    assert run(ops, spec, torch.randn(1, 70)).isnan()[0].tolist() == [i == 4 for i in range(9)]


def test_no_rows_give_no_rows(ops):
    assert run(ops, layer(8, 5), torch.empty(0, 8)).shape == (0, 5)


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("shape", [(1, 3), (37, 100), (20, 3, 72)])
def test_normalize_matches_the_reference(ops, kind, shape):
    x, norm = (torch.randn(2 * shape[0], *shape[1:]) + 2)[::2], norm_of(kind, shape[-1])
    torch.testing.assert_close(ops.normalize(x, norm), REFERENCE.normalize(x, norm))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.zeros(2, 9), {}, r"x must be torch.float32 \[any, 8\]"),
        (torch.zeros(2, 8).half(), {}, "not torch.float16"),
        (torch.zeros(2, 8, device="meta"), {}, "on meta"),
        (torch.zeros(8, 2).T, {}, "contiguous"),
        (torch.zeros(2, 8), {"residual": torch.zeros(1, 5)}, "residual must be"),
        (torch.zeros(2, 8), {"residual": torch.zeros(5).expand(2, 5)}, "overlap"),
        (torch.zeros(2, 8), {"norm": Norm("rms", torch.ones(7), None, 0)}, "norm's weight"),
    ],
)
def test_bad_operands_are_refused(ops, x, options, message):
    with pytest.raises(ValueError, match=message):
        run(ops, layer(8, 5), x, **options)
