import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from support.prerequisites import require
from support.serving import http, sdk, with_faults
from vergence.bench.server import LocalServer

# The network namespace keeps Ray, which probes for cloud services, on loopback.
# The PID namespace ends all of its processes with the test.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


@pytest.fixture(scope="package")
def faults(tmp_path_factory):
    """The folder whose files inject faults into workers. See support/faults/sitecustomize.py."""
    return tmp_path_factory.mktemp("faults")


@pytest.fixture
def set_fault(faults):
    """`set_fault(name, value)` injects a fault until the test ends."""
    yield lambda name, value="": (faults / name).write_text(str(value))
    for file in faults.iterdir():
        file.unlink()


@pytest.fixture(scope="package")
def server(tiny_vlm, faults):
    """The tiny VLM in float32, on real processes. It is shared, so tests must leave it healthy."""
    flags = ["--dtype", "float32", "--served-model-name", "tiny", "alias", "--stall-timeout", "4"]
    flags += ["--limit-mm-per-prompt", "image=50", "--max-queued-requests", "40"]
    with LocalServer(tiny_vlm, *flags, env=with_faults(faults)) as running:
        yield running


@pytest.fixture
def client(server):
    with sdk(server) as opened:
        yield opened


@pytest.fixture
def web(server):
    with http(server) as opened:
        yield opened


@pytest.fixture
def isolated_python():
    can_isolate = shutil.which("unshare") and subprocess.run([*ISOLATED, "true"]).returncode == 0
    require(can_isolate, "Linux namespaces, through `unshare`")
    return [*ISOLATED, sys.executable]


@pytest.fixture
def fault_environment(faults, set_fault):
    with mock.patch.dict(os.environ, with_faults(faults)):
        yield
