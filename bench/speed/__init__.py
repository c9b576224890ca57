"""Benchmarks of the engine's own speed."""
