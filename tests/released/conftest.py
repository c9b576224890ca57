import shutil
from pathlib import Path

import pytest

from vergence.bench.server import LocalServer

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))


@pytest.fixture(scope="session", params=RELEASES, ids=lambda path: path.name)
def recorded(request):
    """The folder that record.py filled, with a release installed. No test may change it."""
    return request.param


@pytest.fixture(scope="package")
def upgraded(recorded, tmp_path_factory):
    """Today's server, on a copy of the release's data folder."""
    data = shutil.copytree(recorded / "data", tmp_path_factory.mktemp("upgrade") / "data")
    flags = ["--dtype", "float32", "--served-model-name", "tiny", "--data-dir", str(data)]
    with LocalServer(str(recorded / "model"), *flags) as server:
        yield server
