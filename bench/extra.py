"""Checks for the optional dependencies of some benchmarks."""

from importlib.util import find_spec

from ..engine.errors import VergenceError


def require_photos() -> None:
    _require("skimage", "The workloads with photos take them from scikit-image")


def require_pages() -> None:
    _require("reportlab", "The page workload sets its page with reportlab")


def require_plots() -> None:
    _require("matplotlib", "The HTML report draws its plots with matplotlib")


def require_cpu_kernels() -> None:
    from ..kernels.cpu import LibraryUnavailableError, supported_isas  # imports torch

    try:
        supported_isas()
    except LibraryUnavailableError as error:
        raise VergenceError(
            f"This measures the CPU kernels, which are unavailable ({error}). "
            "Install a C compiler, and then Vergence again."
        ) from None


def _require(module: str, reason: str) -> None:
    if find_spec(module) is None:
        raise VergenceError(
            f"{reason}, which is missing. Install the `bench` extra: "
            "pip install '.[bench]' in Vergence's folder."
        )
