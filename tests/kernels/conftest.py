import pytest
import torch

from vergence.kernels.cpu import CpuOps, supported_isas
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT8


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """PyTorch's idle threads would spin on the cores that the kernels' threads need."""
    torch.default_generator.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module", params=supported_isas())
def isa(request):
    return request.param


@pytest.fixture(scope="module", params=[CPU_FLOAT32, CPU_INT8], ids=["float32", "int8"])
def ops(request, isa):
    return CpuOps(request.param, threads=3, isa=isa)
