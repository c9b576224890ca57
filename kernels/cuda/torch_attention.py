"""PyTorch's fused attention kernels, which are compiled for every shape ahead of time.

They are called as ATen ops, because the public functions choose a back end themselves. That may be
cuDNN, which stalls to build a plan for each new image size, or the math path with its N² memory.

The host does not know the longest run, so they launch as if each were all the tokens. That suits a
few long runs, and not thousands of windows.
"""

import torch
from torch import Tensor

from ..ops import PagedBatch
from .tiling import ceil_div

aten = torch.ops.aten

NO_MASK, CAUSAL_FROM_BOTTOM_RIGHT = 0, 2  # the memory-efficient kernel's custom_mask_type


def flash_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
    """FlashAttention-2, for 16-bit floats on Ampere and later."""
    out, *_ = aten._flash_attention_forward(
        q,
        k,
        v,
        cum_seq_q=_query_bounds(q, k, bounds),
        cum_seq_k=bounds,
        max_q=len(q),
        max_k=len(k),
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
    )
    return out.flatten(1)


def efficient_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
    """The memory-efficient kernel, which uses Turing's tensor cores. It takes no grouped heads."""
    out, *_ = aten._efficient_attention_forward(
        q[None],
        k[None],
        v[None],
        bias=None,
        cu_seqlens_q=_query_bounds(q, k, bounds),
        cu_seqlens_k=bounds,
        max_seqlen_q=len(q),
        max_seqlen_k=len(k),
        dropout_p=0.0,
        custom_mask_type=NO_MASK,
    )
    return out[0].flatten(1)


def efficient_prefill(q: Tensor, cache: Tensor, batch: PagedBatch, out: Tensor) -> None:
    """Attends for each of `batch.prefills`, over a gathered copy of its float keys and values."""
    _, blocks, block_size, kv_heads, dim = cache.shape
    by_head = cache.view(2, blocks, kv_heads, block_size, dim).transpose(1, 2)
    for tokens, length, row in batch.prefills:
        table = batch.block_tables[row, : ceil_div(length, block_size)]
        keys_and_values = by_head.index_select(2, table).flatten(2, 3)[:, :, :length, None]
        # Each KV head is an item of the batch: [KV heads, tokens, group, dim].
        queries = q[tokens].unflatten(1, (kv_heads, -1)).transpose(0, 1)
        k, v = keys_and_values.expand(-1, -1, -1, queries.shape[2], -1)
        attended, *_ = aten._efficient_attention_forward(
            queries,
            k,
            v,
            bias=None,
            cu_seqlens_q=None,
            cu_seqlens_k=None,
            max_seqlen_q=None,
            max_seqlen_k=None,
            dropout_p=0.0,
            custom_mask_type=CAUSAL_FROM_BOTTOM_RIGHT,
            # Or a tile of one query takes a shortcut, which in torch 2.11 overruns large groups.
            compute_log_sumexp=True,
        )
        out[tokens].unflatten(1, (kv_heads, -1, dim)).transpose(0, 1).copy_(attended)


def _query_bounds(q: Tensor, k: Tensor, bounds: Tensor) -> Tensor:
    """A lone run may have fewer queries than keys."""
    return bounds if len(q) == len(k) else bounds.clamp(max=len(q))
