import gc
import os
import signal

import pytest

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    from support.tiny import save_tiny_vlm  # torch is slow to import, and many tests need none

    return save_tiny_vlm(tmp_path_factory.mktemp("tiny-vlm"))


@pytest.fixture(scope="session")
def tiny_llm(tmp_path_factory):
    from support.tiny import save_tiny_text_model

    return save_tiny_text_model(tmp_path_factory.mktemp("tiny-llm"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The client reads its variables on import, so what it made of them is replaced."""
    from huggingface_hub import constants, hf_api

    from support.hub import running_hub

    with running_hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


@pytest.fixture
def in_process():
    """Engines that this test starts run as threads, and start quickly. See support/rig.py.

    Opt in with `@pytest.mark.usefixtures("in_process")`.
    """
    from support.rig import children_as_threads

    with children_as_threads():
        yield


@pytest.fixture(scope="module")
def in_process_module():
    """The same until the module ends, so it also covers module-scoped engine fixtures.

    Opt in with `pytestmark = pytest.mark.usefixtures("in_process_module")`.
    """
    from support.rig import children_as_threads

    with children_as_threads():
        yield


@pytest.fixture(scope="session", autouse=True)
def private_data_home(tmp_path_factory):
    """Keeps test servers away from the user's own uploaded files and batch jobs."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data-home"))


@pytest.fixture(scope="session", autouse=True)
def no_weight_cache():
    """Keeps test servers out of the user's cache folder. The cache's own tests name another."""
    os.environ["VERGENCE_WEIGHT_CACHE"] = "off"


@pytest.fixture(scope="session", autouse=True)
def default_sigint():
    """A shell's background job ignores SIGINT. Subprocesses would inherit that, and miss Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Collection imports torch and transformers, whose objects every full GC pass would scan."""
    gc.freeze()
