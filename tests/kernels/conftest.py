import os
from contextlib import closing

import pytest
import torch

from support.emulation import EMULATED, emulate
from vergence.kernels.cpu import CpuOps, supported_isas
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT8

LACKING = [isa for isa in EMULATED if isa not in supported_isas()]


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """PyTorch's idle threads would spin on the cores that the kernels' threads need."""
    torch.default_generator.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def build_folder(tmp_path_factory):
    """Shared by all the processes of one run."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


def pytest_collection_modifyitems(items):
    """AMX and i8mm differ from the sets that they extend only in int8 linear layers."""

    def repeats(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        in_floats = params.get("ops") == CPU_FLOAT32 or item.path.name == "test_attention.py"
        return params.get("isa") in {"amx", "i8mm"} & {*LACKING} and in_floats

    items[:] = [item for item in items if not repeats(item)]


def pytest_generate_tests(metafunc):
    """Every instruction set of the host; and emulated ones, where a module sets EMULATE."""
    lacking = LACKING if getattr(metafunc.module, "EMULATE", False) else []
    emulated = [pytest.param(isa, marks=pytest.mark.slow) for isa in lacking]
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", [*supported_isas(), *emulated], indirect=True, scope="module")


@pytest.fixture(scope="module")
def isa(request, build_folder):
    if request.param not in LACKING:
        yield request.param
        return
    with (
        pytest.MonkeyPatch.context() as patch,
        closing(emulate(request.param, build_folder, patch)),
    ):
        yield request.param


@pytest.fixture(scope="module", params=[CPU_FLOAT32, CPU_INT8], ids=["float32", "int8"])
def ops(request, isa):
    return CpuOps(request.param, threads=3, isa=isa)
