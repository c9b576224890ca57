"""Writes a float checkpoint in each quantized format, and returns its dequantized weights."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file
from torch.nn.functional import max_pool2d


def pack_words(values, bits, order=None):
    """Unsigned values [..., n] as int32 words. Field i, from the lowest, holds value order[i]."""
    per_word = 32 // bits
    fields = values.numpy().astype(np.uint32).reshape(*values.shape[:-1], -1, per_word)
    words = sum(fields[..., at] << bits * i for i, at in enumerate(order or range(per_word)))
    return torch.from_numpy(np.ascontiguousarray(words).view(np.int32))


def pack_awq(values):
    return pack_words(values, 4, (0, 2, 4, 6, 1, 3, 5, 7))


@dataclass(frozen=True)
class Scheme:
    method: str
    bits: int = 4
    group: int | None = 32
    symmetric: bool = False
    act_order: bool = False
    variant: str = ""

    def settings(self):
        common = {"quant_method": self.method, "bits": self.bits, "group_size": self.group or -1}
        if self.method == "awq":
            return common | {"version": "gemm", "zero_point": True}
        if self.method == "gptq":
            layout = "gptq_v2" if self.variant == "v2" else "gptq"
            options = {"sym": self.symmetric, "desc_act": self.act_order}
            return common | options | {"checkpoint_format": layout}
        weights = {
            "type": "int",
            "num_bits": self.bits,
            "group_size": self.group,
            "strategy": "group" if self.group else "channel",
            "symmetric": self.symmetric,
            "actorder": "group" if self.act_order else None,
        }
        inputs = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}
        group = {"weights": weights, "input_activations": inputs if self.variant == "a8" else None}
        return {
            "quant_method": self.method,
            "format": "int-quantized" if self.variant == "a8" else "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"]} | group},
            "ignore": ["lm_head"],
        }

    def quantize(self, weight):
        """The tensors that replace a weight, and the float32 matrix that they dequantize to."""
        inputs, top = weight.shape[1], (1 << self.bits) - 1
        size, middle = self.group or inputs, (top + 1) // 2
        grouped = weight.float().unflatten(1, (-1, size))
        if self.symmetric:
            scales = (grouped.abs().amax(-1) / (middle - 1)).half()
            zeros = torch.full(scales.shape, float(middle))
        else:
            low, high = grouped.amin(-1).clamp(max=0), grouped.amax(-1).clamp(min=0)
            scales = ((high - low) / top).half()
            zeros = (-low / scales).round().clamp(1, top)
        steps = scales.float()[..., None]
        codes = (grouped / steps).round_().add_(zeros[..., None]).clamp_(0, top)
        matrix = (codes - zeros[..., None]).mul_(steps).flatten(1)
        codes, index = codes.flatten(1).byte(), torch.arange(inputs, dtype=torch.int32) // size
        if (
            self.act_order
        ):  # this shuffles the layer's inputs, which is harmless only in a random model
            places = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
            codes, matrix, index = codes[:, places], matrix[:, places], index[places]
        return self._tensors(codes, scales, zeros.byte(), index), matrix

    def _tensors(self, codes, scales, zeros, index):
        if self.method == "awq":
            return {"qweight": pack_awq(codes.T), "qzeros": pack_awq(zeros.T), "scales": scales.T}
        if self.method == "gptq":
            return {
                "qweight": pack_words(codes, self.bits).T,
                "qzeros": pack_words(zeros.T - int(self.variant != "v2"), self.bits),
                "scales": scales.T,
                "g_idx": index,
            }
        codes, zeros = (x.char().add(-(1 << self.bits - 1)) for x in (codes, zeros))
        tensors = {"weight_scale": scales} | ({"weight_g_idx": index} if self.act_order else {})
        if self.variant == "a8":
            tensors["weight"] = codes
        else:
            tensors["weight_packed"] = pack_to_int32(codes, self.bits)
            tensors["weight_shape"] = torch.tensor(codes.shape)
            zeros = pack_to_int32(zeros, self.bits, packed_dim=0)
        return tensors if self.symmetric else tensors | {"weight_zero_point": zeros}


@dataclass(frozen=True)
class Fp8Scheme:
    method: str
    strategy: str  # what has a scale: the tensor, each channel, or each block of 128 x 128
    activations: str | None = "dynamic"
    act_order = False

    def settings(self):
        block = [128, 128] if self.strategy == "block" else None
        if self.method == "fp8":
            options = {"activation_scheme": self.activations, "weight_block_size": block}
            return {"quant_method": "fp8", "fmt": "e4m3"} | options
        fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
        dynamic = self.activations == "dynamic"
        inputs = fp8 | {"strategy": "token" if dynamic else "tensor", "dynamic": dynamic}
        group = {
            "targets": ["Linear"],
            "weights": fp8 | {"strategy": self.strategy, "block_structure": block},
            "input_activations": self.activations and inputs,
        }
        return {
            "quant_method": self.method,
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head"],
        }

    def quantize(self, weight):
        outputs, inputs = weight.shape
        shapes = {"tensor": weight.shape, "channel": (1, inputs), "block": (128, 128)}
        rows, columns = shapes[self.strategy]
        scales = max_pool2d(weight.float().abs()[None], (rows, columns), ceil_mode=True)[0] / 448
        steps = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:outputs, :inputs]
        codes = (weight / steps).to(torch.float8_e4m3fn)
        name = "weight_scale_inv" if self.method == "fp8" and rows == 128 else "weight_scale"
        tensors = {"weight": codes, name: scales[0] if self.strategy == "tensor" else scales}
        if self.activations == "static":
            tensors["input_scale"] = torch.ones(1)
        return tensors, codes.float() * steps


SCHEMES = {
    "awq": Scheme("awq"),
    "gptq": Scheme("gptq", symmetric=True),
    "gptq v2": Scheme("gptq", variant="v2"),
    "gptq act-order": Scheme("gptq", act_order=True),
    "gptq one group": Scheme("gptq", group=None),
    "gptq 8 bits": Scheme("gptq", bits=8),
    "w8a8": Scheme("compressed-tensors", 8, None, symmetric=True, variant="a8"),
    "w8a8 asymmetric": Scheme("compressed-tensors", 8, None, variant="a8"),
    "w8a16": Scheme("compressed-tensors", 8, None),
    "w4a16": Scheme("compressed-tensors", symmetric=True),
    "w4a16 asymmetric": Scheme("compressed-tensors"),
    "w4a16 actorder": Scheme("compressed-tensors", act_order=True),
    "fp8 block": Fp8Scheme("fp8", "block"),
    "fp8 static": Fp8Scheme("fp8", "tensor", "static"),
    "fp8 dynamic": Fp8Scheme("compressed-tensors", "channel"),
    "fp8 w8a16": Fp8Scheme("compressed-tensors", "block", None),
}


def save_quantized(tensors, config, scheme, folder):
    """Quantizes a text model's decoder layers. Returns all its weights, dequantized."""
    stored, dequantized = {}, dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            parts, dequantized[name] = scheme.quantize(tensor)
            stored |= {
                name.removesuffix("weight") + key: x.contiguous() for key, x in parts.items()
            }
        else:
            stored[name] = tensor
    save_file(stored, Path(folder, "model.safetensors"))
    save_config(folder, config | {"quantization_config": scheme.settings()})
    return dequantized


def copy_quantized(source, scheme, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(Path(source, "model.safetensors"))
    return save_quantized(tensors, load_config(source), scheme, folder)


def load_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def save_config(folder, config):
    Path(folder, "config.json").write_text(json.dumps(config))
