"""Validates tensors, and describes them to C as pointers and as the fields of api.h's structs."""

from functools import lru_cache

import torch
from torch import Tensor

from ..delta_net import DeltaLayer, DeltaState
from ..ops import Norm, PagedBatch
from .allocators import LINE_BYTES
from .native import CData, api, ffi, pointer

NORM_KINDS = {"rms": api.RMS_NORM, "layer": api.LAYER_NORM}


def address(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | None) -> CData:
    """A pointer to the tensor, which must have this dtype and shape. None matches any size."""
    sizes = tensor.shape
    if tensor.dtype is not dtype or not tensor.is_cpu or not _matches(sizes, shape):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be {dtype} [{expected}] on the CPU, "
            f"not {tensor.dtype} {list(sizes)} on {tensor.device}."
        )
    if tensor.stride()[-1] != 1 and sizes[-1] > 1 and tensor.numel():
        raise ValueError(f"The last dimension of {name} must be contiguous.")
    return pointer(tensor.data_ptr())


@lru_cache(maxsize=1024)  # an eager step asks about the same few shapes hundreds of times
def _matches(sizes: tuple[int, ...], shape: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, sizes, strict=False)
    return len(sizes) == len(shape) and all(wanted in (None, size) for wanted, size in pairs)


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


def delta_net(
    x: Tensor, gates: Tensor, layer: DeltaLayer, state: DeltaState, batch: PagedBatch
) -> dict[str, object]:
    key_heads, count, key_dim, value_dim, taps = layer.sizes
    require_head_shape(count, key_heads, max(key_dim, value_dim))
    if value_dim % 64 or not 0 < taps <= api.MAX_TAPS:
        raise ValueError(f"A delta net cannot have {taps} taps and values of {value_dim}.")
    if state.matrices.data_ptr() % LINE_BYTES or not all(
        map(Tensor.is_contiguous, (*state, layer.conv))
    ):
        raise ValueError("A delta net's state must be aligned, and it and its taps contiguous.")
    assert batch.recurrent
    channels = 2 * key_heads * key_dim + count * value_dim
    (rows, ring, _), sequences = state.recent.shape, len(batch.context_lengths)
    by_sequence = {
        "context_lengths": batch.context_lengths,
        "table_rows": batch.table_rows,
        "state_lengths": batch.recurrent.state_lengths,
        "draft_counts": batch.recurrent.draft_counts,
    }
    return {name: indices(name, each, sequences) for name, each in by_sequence.items()} | {
        "x": floats("x", x, None, channels),
        "gates": floats("gates", gates, len(x), 2 * count),
        "conv": floats("conv", layer.conv, taps, channels),
        "rates": floats("rates", layer.rates, count),
        "biases": floats("biases", layer.biases, count),
        "matrices": floats("matrices", state.matrices, rows, count, key_dim, value_dim),
        "recent": floats("recent", state.recent, rows, ring, channels + 2 * count),
        "query_starts": indices("query_starts", batch.query_starts, sequences + 1),
        "sequences": sequences,
        "tokens": len(x),
        "rows": rows,
        "ring": ring,
        "x_stride": x.stride(0),
        "gate_stride": gates.stride(0),
        "key_heads": key_heads,
        "heads": count,
        "key_dim": key_dim,
        "value_dim": value_dim,
        "taps": taps,
    }


def require_writable(name: str, tensor: Tensor) -> None:
    """Refuses a tensor, such as an expanded one, whose elements share memory."""
    if tensor.is_contiguous():
        return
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
