"""The transformers back end: transformers' own model code, on our kernels and caches."""
