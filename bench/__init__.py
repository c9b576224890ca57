"""Benchmarks and load tests."""

from ..engine import moved  # noqa: F401  (importing it installs the finder)
