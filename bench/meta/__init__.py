"""Runs the GPU path with no GPU: tensors have shapes but no values, and kernels do nothing."""
