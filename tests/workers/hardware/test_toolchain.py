"""Triton's real start, on a host that lacks what it compiles its driver with."""

import sys
import sysconfig

import pytest
import torch

from vergence.engine.errors import StartupError
from vergence.workers.hardware.devices import require_triton

triton = pytest.importorskip("triton")

PACKAGES = rf"apt install gcc libc6-dev python3\.{sys.version_info.minor}-dev"


@pytest.fixture(autouse=True)
def first_start(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(triton.runtime.driver, "_active", None)
    monkeypatch.setattr(triton.runtime.driver, "_default", None)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)


def test_no_compiler_names_the_packages(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    # Triton 3.8, unlike 3.6, remembers a compiler that it has found.
    getattr(getattr(triton.runtime.build, "_find_compiler", None), "cache_clear", lambda: None)()
    with pytest.raises(StartupError, match=f"{PACKAGES}.*Failed to find C compiler"):
        require_triton()


def test_no_python_headers_names_the_packages(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    with pytest.raises(StartupError, match=f"{PACKAGES}.*CalledProcessError"):
        require_triton()
    assert "Python.h" in capfd.readouterr().err
