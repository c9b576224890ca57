"""Reads a checkpoint's tensors, float or quantized."""
