import pytest
import torch

from vergence.kernels.cpu import CpuOps, supported_isas
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT8


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module", params=supported_isas())
def isa(request):
    return request.param


@pytest.fixture(scope="module", params=[CPU_FLOAT32, CPU_INT8], ids=["float32", "int8"])
def ops(request, isa):
    return CpuOps(request.param, threads=3, isa=isa)
