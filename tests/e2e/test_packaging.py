"""The wheel holds every runtime file, and works outside the checkout."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.photos import ask, noise
from support.serving import CHAT, http
from vergence.bench.server import LocalServer

ROOT = Path(__file__).parents[2]
PACKAGES = ["bench", "engine", "frontend", "kernels", "workers"]
BUILD_FILES = (".c", ".h", ".clang-format", ".so", ".pyc")


def runtime_files(root):
    """The modules, and the static files, templates and data that they read."""
    files = (path for name in PACKAGES for path in (root / name).rglob("*") if path.is_file())
    return {path.relative_to(root) for path in files if not path.name.endswith(BUILD_FILES)}


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [True, False], ids=["with a compiler", "without"])
def test_an_installed_wheel_serves(tiny_vlm, tmp_path, monkeypatch, compiler):
    leftovers = shutil.ignore_patterns(".*", "*.so", "build", "*.egg-info", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers), tmp_path / "site"
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-compile", "--target", site]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, source],
        env=os.environ | ({} if compiler else {"CC": "/no/such/compiler"}),
        check=True,
        timeout=500,
    )
    assert runtime_files(site / "vergence") == runtime_files(ROOT)

    monkeypatch.chdir(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(site)}
    with LocalServer(tiny_vlm, env=environment) as server, http(server) as web:
        body = {"messages": ask("What?", noise(1)), "max_tokens": 3, "ignore_eos": True}
        assert web.post(CHAT, json=body).json()["usage"]["completion_tokens"] == 3
        assert "<title>Vergence playground</title>" in web.get("/").text
        libraries = [mapping.path for mapping in server.processes()["worker 0"].memory_maps()]
        assert any(path.startswith(str(site)) for path in libraries) == compiler
        assert ("precision: int8" in server.log) == compiler
        assert ("WARNING" in server.log) != compiler


def test_the_kernels_folder_has_no_init_file():
    """With one, it would shadow the `kernels` package that transformers imports."""
    assert not (ROOT / "kernels/__init__.py").exists()


@pytest.mark.slow
def test_the_checkout_does_not_shadow_the_kernels_package_that_transformers_needs():
    code = "import kernels; from transformers import LlamaForCausalLM; print(kernels.__file__)"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_all_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [listed for name, listed in project["optional-dependencies"].items() if name != "dev"]
    declared = {
        canonicalize_name(Requirement(x).name) for x in chain(project["dependencies"], *extras)
    }
    imported = set()
    for path in (path for name in PACKAGES for path in (ROOT / name).rglob("*.py")):
        if path.parent == ROOT / "bench/peers/drivers":  # these run in the peers' environments
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    assert not {
        module
        for module in imported - sys.stdlib_module_names - {"vergence"}
        if declared.isdisjoint(map(canonicalize_name, providers.get(module, ())))
    }
