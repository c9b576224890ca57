"""Validates tensors, and describes them to C as pointers and as the fields of api.h's structs."""

import torch
from torch import Tensor

from ..ops import Norm
from .native import CData, api, ffi, pointer

NORM_KINDS = {"rms": api.RMS_NORM, "layer": api.LAYER_NORM}


def address(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | None) -> CData:
    """A pointer to the tensor, which must have this dtype and shape. None matches any size."""
    sizes = tensor.shape
    if (
        tensor.dtype != dtype
        or not tensor.is_cpu
        or len(sizes) != len(shape)
        or any(wanted not in (None, size) for wanted, size in zip(shape, sizes, strict=True))
    ):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be {dtype} [{expected}] on the CPU, "
            f"not {tensor.dtype} {list(sizes)} on {tensor.device}."
        )
    if sizes[-1] > 1 and tensor.stride(-1) != 1 and tensor.numel():
        raise ValueError(f"The last dimension of {name} must be contiguous.")
    return pointer(tensor.data_ptr())


def floats(name: str, tensor: Tensor, *shape: int | None) -> CData:
    return address(name, tensor, torch.float32, *shape)


def indices(name: str, tensor: Tensor, *shape: int | None) -> CData:
    return address(name, tensor, torch.int32, *shape)


def heads(name: str, tensor: Tensor, *shape: int | None) -> dict[str, object]:
    data = floats(name, tensor, *shape)
    return {"data": data, "token_stride": tensor.stride(0), "head_stride": tensor.stride(1)}


def norm(given: Norm | None, width: int) -> dict[str, object]:
    if given is None:
        return {"kind": api.NO_NORM}
    return {
        "kind": NORM_KINDS[given.kind],
        "weight": floats("The norm's weight", given.weight, width),
        "bias": ffi.NULL if given.bias is None else floats("The norm's bias", given.bias, width),
        "eps": given.eps,
    }


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> dict[str, object]:
    target = heads("x", x, None, None, None)
    require_writable("x", x)
    tokens, count, dim = x.shape
    if dim % 2:
        raise ValueError(f"Only heads of even size can be rotated, not of {dim}.")
    return {
        "x": target,
        "cos": floats("cos", cos, tokens, dim // 2),
        "sin": floats("sin", sin, tokens, dim // 2),
        "tokens": tokens,
        "heads": count,
        "dim": dim,
        "cos_stride": cos.stride(0),
        "sin_stride": sin.stride(0),
    }


def require_writable(name: str, tensor: Tensor) -> None:
    """Refuses a tensor, such as an expanded one, whose elements share memory."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent and tensor.numel():
            raise ValueError(f"{name} is written in place, so its elements must not overlap.")
        extent += stride * (size - 1)


def require_head_shape(count: int, kv_heads: int, dim: int) -> None:
    if not 0 < dim <= api.MAX_HEAD_DIM:
        raise ValueError(f"A head's size must be from 1 to {api.MAX_HEAD_DIM}, not {dim}.")
    if not 0 < kv_heads <= count or count % kv_heads:
        raise ValueError(f"{count} query heads cannot share {kv_heads} KV heads evenly.")
