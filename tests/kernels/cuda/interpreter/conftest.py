import pytest
import torch

from vergence.kernels.cuda import CudaOps, GpuInfo
from vergence.kernels.formats import Numerics
from vergence.kernels.reference import ReferenceOps

GPUS = {
    "turing": GpuInfo(75, 8, 64 * 1024),
    "ampere": GpuInfo(80, 8, 163 * 1024),
    "ada": GpuInfo(89, 8, 99 * 1024),
    "hopper": GpuInfo(90, 8, 227 * 1024),
}


@pytest.fixture
def backends():
    """Makes the kernels, and the reference for them."""

    def make(gpu="hopper", dtype=torch.float16, int8_kv=False):
        numerics = Numerics.unquantized(str(dtype).removeprefix("torch.")).with_int8_kv(int8_kv)
        return CudaOps(numerics, torch.device("cpu"), GPUS[gpu]), ReferenceOps(numerics)

    return make


@pytest.fixture
def assert_agrees(backends):
    def check(trial, *arguments, **options):
        kernels, reference = backends(*arguments, **options)
        assert trial.error(kernels, reference) <= trial.tolerance(kernels)

    return check
