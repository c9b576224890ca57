"""Lays LoRA weights out for the C kernel."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import Numerics
from ..lora import LoraSpec
from .native import CData, api, ffi, pointer


@dataclass(frozen=True, slots=True)
class PackedLora:
    layout: CData  # api.h's Lora
    tensors: tuple[Tensor, ...]  # that it points to


def pack_lora(spec: LoraSpec, numerics: Numerics) -> PackedLora:
    """Beside quantized weights, float32 would take too large a share of the bandwidth."""
    halves = numerics.integer_matmul
    down, up = (
        F.pad(x, (0, api.LORA_PADDING)).to(torch.float16 if halves else torch.float32).contiguous()
        for x in (spec.down, spec.up)
    )
    starts, tiles = spec.tables(down.device)
    tensors = {"down": down, "up": up, "starts": starts, "tiles": tiles}
    fields = {name: pointer(tensor.data_ptr()) for name, tensor in tensors.items()} | {
        "type": api.FLOAT16 if halves else api.FLOAT32,
        "slot_count": len(starts) - 1,
        "tile_count": len(tiles),
        "groups": down.shape[1],
        "max_rank": spec.max_rank,
        "activation": getattr(api, (spec.activation or "identity").upper()),
        "gated": spec.gated,
        "inputs": spec.down.shape[2],
        "outputs": spec.up.shape[1],
        "down_stride": down.shape[2],
        "up_stride": up.shape[1],
    }
    return PackedLora(ffi.new("Lora *", fields)[0], (*tensors.values(),))
