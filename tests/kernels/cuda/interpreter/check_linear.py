import numpy as np
import pytest
import torch

from vergence.kernels.checks.random_inputs import RandomInputs, Scheme
from vergence.kernels.checks.trials import LinearTrial, NormTrial
from vergence.kernels.cuda.packing import Fp8Matrix, Int8Matrix
from vergence.kernels.ops import LinearSpec
from vergence.kernels.quantized import Fp8Weight
from vergence.kernels.reference import ACTIVATIONS

AWQ, W8A8 = Scheme(4, 128, zeros=True), Scheme(8, 1152, int8_activations=True)
FP8, FP8_BLOCKS = (Scheme(8, group, fp8=True, fp8_activations=True) for group in (1152, 128))


def pack(ops, outputs, inputs, scheme):
    weight = RandomInputs(ops).matrix(outputs, inputs, scheme)
    return ops.pack_linear(LinearSpec(weight, None, "decoder"))


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("shape", [(7,), (3, 80), (3584,)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_norms(assert_agrees, kind, shape, dtype):
    assert_agrees(NormTrial(kind, shape), dtype=dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_activations(assert_agrees, activation, gated):
    assert_agrees(LinearTrial(530, 21, None, True, activation, gated, (5,)), dtype=torch.float32)


@pytest.mark.parametrize("bias", [False, True])
def test_float_layers_without_an_activation(assert_agrees, bias):
    assert_agrees(LinearTrial(33, 21, None, bias))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("inputs", "scheme"),
    [
        (256, AWQ),
        (512, Scheme(4, 256, order=True)),
        (192, Scheme(4, 64, zeros=True, order=True)),
        (288, Scheme(4, 96)),
        (135, Scheme(4, 27, zeros=True)),
        (5, Scheme(4, 1, zeros=True)),
        (131, Scheme(4, 131)),
        (160, Scheme(8, 32, zeros=True)),
        (200, Scheme(8, 200)),
        (200, Scheme(8, 200, order=True, int8_activations=True)),
        (256, Scheme(8, 128, int8_activations=True)),
    ],
    ids=str,
)
def test_quantization_schemes(assert_agrees, inputs, scheme, dtype):
    assert_agrees(LinearTrial(37, inputs, scheme, batches=(1, 513)), dtype=dtype)


@pytest.mark.parametrize("gpu", ["turing", "ampere", "hopper"])
@pytest.mark.parametrize("scheme", [AWQ, W8A8], ids=["W4A16", "W8A8"])
def test_every_tile_with_split_k_and_a_gate(backends, assert_agrees, gpu, scheme):
    batches = backends(gpu)[0].quantized_batch_sizes[:-1]
    assert_agrees(LinearTrial(138, 1152, scheme, True, "silu", True, batches), gpu)


@pytest.mark.parametrize("gpu", ["turing", "ampere", "ada", "hopper"])
@pytest.mark.parametrize("scheme", [FP8, FP8_BLOCKS], ids=["rows", "blocks"])
def test_fp8_uses_its_tensor_cores_only_where_there_are_any(backends, assert_agrees, gpu, scheme):
    kernels, _ = backends(gpu)
    assert isinstance(pack(kernels, 8, 1152, scheme).matrix, Fp8Matrix) == (
        gpu in ("ada", "hopper")
    )
    batches = kernels.quantized_batch_sizes[::2]
    assert_agrees(LinearTrial(74, 1152, scheme, True, "silu", True, batches), gpu)


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize(("inputs", "offset"), [(300, 0), (200, 72), (139, 127)])
def test_fp8_shards_that_begin_and_end_inside_blocks(assert_agrees, inputs, offset, activations):
    scheme = Scheme(8, 128, fp8=True, fp8_activations=activations, offset=offset)
    assert_agrees(LinearTrial(48, inputs, scheme, batches=(1, 513)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_fp8_code_is_decoded_exactly(backends, dtype):
    kernels, _ = backends("ampere", dtype)
    codes = torch.arange(256, dtype=torch.uint8)[:, None].view(torch.float8_e4m3fn)
    weight = Fp8Weight(codes=codes, scales=torch.ones(256, 1))
    layer = kernels.pack_linear(LinearSpec(weight, None, "decoder"))
    actual = kernels.linear(torch.ones(1, 1, dtype=dtype), layer)
    torch.testing.assert_close(actual, codes.T.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("rows", "rtol"), [(5, 1e-3), (150, 5e-3)], ids=["Triton", "cuBLAS"])
@pytest.mark.parametrize("scheme", [FP8, FP8_BLOCKS], ids=["rows", "blocks"])
def test_fp8_is_the_exact_product_of_the_quantized_inputs(backends, scheme, rows, rtol):
    kernels, _ = backends()
    random = RandomInputs(kernels)
    weight, x = random.matrix(64, 1152, scheme), random.normal(rows, 1152)
    x[:, 7] *= 100  # an outlier channel
    x[4] = 0
    groups = x.float().unflatten(1, (-1, scheme.group))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-20) / 448
    rounded = (groups * (1 / scales)).to(torch.float8_e4m3fn).float() * scales
    actual = kernels.linear(x, kernels.pack_linear(LinearSpec(weight, None, "decoder")))
    expected = rounded.flatten(1) @ weight.dequantize().T
    torch.testing.assert_close(actual.float(), expected, rtol=rtol, atol=1e-4)


def test_an_mlp_of_an_odd_width_is_padded_at_load_and_never_copied(backends, monkeypatch):
    results = []
    for ops in backends():
        random = RandomInputs(ops)
        up = ops.pack_linear(LinearSpec(random.matrix(120, 32, None), None, "vision", "silu", True))
        down = ops.pack_linear(LinearSpec(random.matrix(32, 60, None), None, "vision"))
        monkeypatch.setattr(torch.nn.functional, "pad", None)
        results.append(ops.linear(ops.linear(random.normal(5, 32), up), down))
    torch.testing.assert_close(*results, rtol=0, atol=5e-3)


def test_w8a8_is_the_exact_product_of_the_quantized_inputs(backends):
    kernels, _ = backends()
    weight, x = (
        RandomInputs(kernels).matrix(70, 1152, W8A8),
        RandomInputs(kernels).normal(150, 1152),
    )
    x[4] = 0
    layer = kernels.pack_linear(LinearSpec(weight, None, "decoder"))
    assert isinstance(layer.matrix, Int8Matrix)
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-20) / 127
    expected = (x / scales).round() * scales @ weight.dequantize().T
    torch.testing.assert_close(kernels.linear(x, layer).float(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from the interpreter's maximum
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    "scheme", [None, AWQ, W8A8, FP8_BLOCKS], ids=["float", "W4A16", "W8A8", "FP8"]
)
def test_a_non_finite_input_corrupts_its_row_and_no_other(backends, scheme, normalized, poison):
    kernels, _ = backends()
    x, norm = RandomInputs(kernels).normal(3, 1152), RandomInputs(kernels).norm("rms", 1152)
    x[1, 1151] = poison
    with np.errstate(all="ignore"):
        y = kernels.linear(x, pack(kernels, 8, 1152, scheme), norm if normalized else None)
    assert y.isfinite().sum(1).tolist() == [8, 0, 8]


@pytest.mark.parametrize("scheme", [AWQ, W8A8], ids=["W4A16", "W8A8"])
def test_strided_rows_leave_their_neighbours_untouched(backends, scheme):
    kernels, _ = backends()
    layer = pack(kernels, 10, 1152, scheme)
    x = torch.full((4, 1200), torch.nan).half()[:3, 5:1157].normal_()
    buffer = torch.zeros(4, 30).half()
    kernels.linear(x, layer, residual=buffer[:3, 10:20])
    expected = torch.nn.functional.pad(kernels.linear(x.contiguous(), layer), (10, 10, 0, 1))
    assert torch.equal(buffer, expected)


@pytest.mark.parametrize(
    ("scheme", "bytes_per_weight"), [(AWQ, 0.5 + 4 / 128), (Scheme(8, 64), 1 + 4 / 64)]
)
def test_weights_stay_packed(backends, scheme, bytes_per_weight):
    matrix = pack(backends()[0], 64, 256, scheme).matrix
    held = [matrix.words.untyped_storage(), matrix.zeros_and_scales.untyped_storage()]
    assert sum(storage.nbytes() for storage in held) == 64 * 256 * bytes_per_weight
