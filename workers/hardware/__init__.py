"""What differs between a CPU and a GPU, beyond the kernels."""
